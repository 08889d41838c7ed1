"""Every real template over every shape, and made-up templates that depend on their history."""

import json
import re

import pytest

from compaction import TemplateRefusedError
from compaction import v1 as pb
from compaction.chat.files import read_model
from compaction.chat.model import ChatModel
from compaction.cli.main import main
from tests.support import matrix
from tests.support.engine import ScriptedEngine
from tests.support.matrix import calling
from tests.support.models import ROOT, TEMPLATES, Model
from tests.support.stack import TOOLS, free_port, result, system, user

EVERYDAY = [shape for shape in matrix.SHAPES if shape not in ("system", "text + call")]


def documented():
    """The table in docs/templates.md, as {template: {shape: cell}}."""
    page = (ROOT / "docs/templates.md").read_text()
    header, _, *rows = (
        re.search(r"^\| templates \|.*?\n\n", page, re.S | re.M)[0].strip().split("\n")
    )
    shapes = [cell.strip() for cell in header.split("|")[2:-1]]
    return {
        name.strip(): dict(zip(shapes, map(str.strip, cells), strict=True))
        for _, names, *cells, _ in (row.split("|") for row in rows)
        for name in names.split(",")
    }


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_shape_equals_the_templates_own_render_or_is_refused(start, template):
    assert matrix.row(start(template)) == documented()[template]


def test_at_least_48_templates_refuse_no_everyday_shape_that_they_accept():
    rows = documented()
    assert set(rows) == set(TEMPLATES)
    assert sum(all(row[s] != matrix.REFUSED for s in EVERYDAY) for row in rows.values()) >= 48


def chatml(body="{{ m.content }}", before="", prompt=""):
    return (
        f"{before}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{body}<|im_end|>\n"
        f"{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{prompt}{{% endif %}}"
    )


DEPEND_ON_HISTORY = {
    "a counter": chatml("{{ loop.index }}. {{ m.content }}"),
    "a count of results": chatml(
        "{% if m.role == 'tool' %}{% set ns.n = ns.n + 1 %}#{{ ns.n }} {% endif %}{{ m.content }}",
        before="{% set ns = namespace(n=0) %}",
    ),
    "a late threshold": chatml(
        "{{ 'Hurry. ' if loop.index > 20 and m.role == 'user' }}{{ m.content }}"
    ),
    "a far threshold": chatml(
        "{{ 'Hurry. ' if loop.index > 70 and m.role == 'user' }}{{ m.content }}"
    ),
    "a far threshold by way of names": chatml(
        "{{ 'Hurry. ' if late(loop.index) and m.role == 'user' }}{{ m.content }}",
        before="{% set ns = namespace() %}{% set ns.n = 70 %}{% set limit = ns.n + 1 %}"
        "{% macro late(n) %}{{ 'y' if n > limit }}{% endmacro %}",
    ),
    "a far threshold set in the loop": chatml(
        "{% set n = 70 %}{{ 'Hurry. ' if loop.index > n and m.role == 'user' }}{{ m.content }}"
    ),
    "a far threshold as a range": chatml(
        "{% set at = loop.index %}{% for n in range(70) %}"
        "{{ 'Hurry. ' if loop.last and n < at and m.role == 'user' }}{% endfor %}{{ m.content }}"
    ),
    "a threshold in an option": chatml(
        "{{ 'Hurry. ' if loop.index > limit | default(9) and m.role == 'user' }}{{ m.content }}"
    ),
    **{
        f"a threshold worked out as {late}": chatml(
            f"{{{{ 'Hurry. ' if {late} and m.role == 'user' }}}}{{{{ m.content }}}}"
        )
        for late in (
            "loop.index > 7 * 7",
            "loop.index // 7 > 6",
            "loop.index > 20 + 20 + 20",
            "loop.index > 30.0",
            "loop.index > '30' | int",
        )
    },
    "a mark on the first result": chatml(
        "{% if m.role == 'tool' %}{{ ns.mark }}{% set ns.mark = '' %}{% endif %}{{ m.content }}",
        before="{% set ns = namespace(mark='Results: ') %}",
    ),
    "a switch in the task": chatml(prompt="{{ 'Briefly: ' if '/short' in messages[0].content }}"),
    "a switch in any message": chatml(
        before="{% set on = '/short' %}",
        prompt="{{ 'Briefly: ' if on in messages | map(attribute='content') | join }}",
    ),
    "the task repeated": chatml(prompt="{{ messages[0].content | length }}"),
}


@pytest.mark.parametrize("source", DEPEND_ON_HISTORY.values(), ids=DEPEND_ON_HISTORY)
def test_a_template_that_depends_on_earlier_history_is_still_exact(start, tmp_path, source):
    stack = start(Model(tmp_path, "qwen3", source=source))
    options = {"limit": 30} if "default" in source else {}
    rollout, history = stack.client.start_rollout(chat_template_kwargs=options), []
    for number in range(40):
        new = [(result if number % 3 == 1 else user)(f"M{number}" + " /short" * (number == 0))]
        reply = rollout.generate(new)
        history += new
        whole, prompt = stack.model.render(history, **options), stack.engine.prompt()
        assert prompt.rpartition("Fine.")[2] == whole.rpartition("Fine.")[2]
        history.append(reply.message)


@pytest.mark.parametrize(
    "shown",
    [
        "(calls | map(attribute='id') | list + [m.tool_call_id]).index(m.tool_call_id)",
        "calls | map(attribute='id') | unique | list | length",
        "'write' in calls | map(attribute='function.name')",
        "replies | map('length') | max",
        "messages[: loop.index0] | selectattr('name') | list | length > 0",
    ],
)
def test_a_template_that_reads_earlier_calls_is_still_exact(start, models, tmp_path, shown):
    found = (
        "{% set replies = messages[: loop.index0] | map(attribute='tool_calls') | select | list %}"
        "{% set calls = replies | sum(start=[]) %}{% set m = message %}"
    )
    opening = "{{- '\\n<tool_response>\\n' }}"
    source = models("qwen3").source.replace(opening, f"{opening}{found}{{{{ calls and {shown} }}}}")
    stack = start(Model(tmp_path, "qwen3", source=source))
    rollout, history, new = stack.client.start_rollout(tools=TOOLS), [], [user("U")]
    call = '<tool_call>\n{"name": "%s", "arguments": {}}\n</tool_call>'
    for names in (["read", "write"], ["read"], ["read"]):
        stack.engine.say("\n".join(call % name for name in names) + "<|im_end|>")
        history += [*new, (reply := rollout.generate(new)).message]
        new = [result("X", c) | {"name": "read"} for c in reply.tool_calls]
    rollout.generate(new)

    results = re.compile("<tool_response>.*?</tool_response>", re.S).findall
    assert results(stack.engine.prompt()) == results(stack.model.render(history + new, TOOLS))


@pytest.mark.parametrize(
    "test",
    [
        "last.content == 'Stop.'",
        "last.tool_calls and last.tool_calls[0].function.arguments.quiet",
        "last.tool_calls and last.tool_calls[0].function.arguments['mode'] == 'fast'",
    ],
)
def test_a_template_that_reads_what_a_stand_in_lacks_is_refused(start, models, tmp_path, test):
    mark = "{% set last = messages[-2] %}{{ 'Note: ' if last and " + test + " }}"
    with pytest.raises(TemplateRefusedError, match="depends on that reply's arguments"):
        start(Model(tmp_path, "qwen3", source=models("qwen3").source + mark))


@pytest.mark.parametrize("calls", ["", '\n<tool_call>\n{"name": "read"}\n</tool_call>'])
def test_a_template_that_looks_into_the_last_reply_is_still_exact(start, models, tmp_path, calls):
    mark = "{{ 'Note: ' if messages[1:] and 'DONE' in messages[-2].content }}"
    stack = start(Model(tmp_path, "qwen3", source=models("qwen3").source + mark))
    for text, ending in [("It is DONE now.", "Note: "), ("Not yet.", "assistant\n")]:
        stack.engine.say(f"{text}{calls}<|im_end|>")
        rollout = stack.client.start_rollout(tools=TOOLS)
        assert len(rollout.generate([user("U")]).tool_calls) == bool(calls)
        rollout.generate([result("X") if calls else user("X")])
        assert stack.engine.prompt().endswith(ending)


def test_a_long_option_is_not_kept_again_for_each_shape_of_turn(tmp_path):
    folder = Model(tmp_path, "qwen3", source=chatml(prompt="{{ lead }}")).folder
    model = ChatModel(read_model(str(folder)), pb.ReplyFormat())
    short, long = (model.dialect(json.dumps({"lead": "x" * n}), False) for n in (9, 99_999))
    assert short.frames
    assert not long.frames


@pytest.mark.parametrize("template", ["inkling", "muse_glimmer"])
def test_a_result_of_an_earlier_call_is_named_after_that_call(start, template):
    stack = start(template)
    rollout, history = stack.client.start_rollout(tools=TOOLS), [user("U")]
    stack.engine.say(*[calling(stack.model, name) for name in ("read", "write")])
    history += [(first := rollout.generate(history)).message, user("V")]
    history += [rollout.generate(history[-1:]).message, result("LATE", first.tool_calls[0])]
    rollout.generate(history[-1:])
    assert re.search(r'read(<\|content_text\|>|">\n)LATE', stack.engine.prompt())


@pytest.mark.parametrize(
    "shown",
    [
        "",
        "{{ m.tool_call_id }}",
        "{{ m.tool_call_id[:3] if m.role == 'tool' }}",
        "{{ m.values() | reject('eq', m.content) | join if 'removed' in m.content }}",
    ],
)
def test_cleared_results_are_rebuilt_with_what_sets_them_apart(start, models, tmp_path, shown):
    source = models("qwen3").source.replace(
        "{{- '\\n<tool_response>\\n' }}",
        "{{- '\\n<tool_response>\\n' }}{% set m = message %}{{ m.name }}" + shown,
    )
    stack = start(Model(tmp_path, "qwen3", source=source))
    rollout, history, new = stack.client.start_rollout(tools=TOOLS), [], [user("U")]
    for name in "aaabab":
        stack.engine.say(calling(stack.model, "read"))
        history += [*new, (reply := rollout.generate(new)).message]
        new = [result("X", reply.tool_calls[0]) | {"name": name}]
    step = {"clear_tool_results": {"keep": 1, "placeholder": "removed"}}
    rollout.generate(new, compact={"steps": [step]})

    cleared = [m | {"content": "removed"} if m["role"] == "tool" else m for m in history]
    results = re.compile("<tool_response>.*?</tool_response>", re.S).findall
    assert results(stack.engine.prompt()) == results(stack.model.render(cleared + new, TOOLS))


@pytest.mark.parametrize(
    ("body", "new", "cause"),
    [
        ("{{ m.content }}{{ m.content if m.role == 'tool' }}", result("X"), "repeats the content"),
        ("{{ m.content[:60] if m.role == 'tool' else m.content }}", result("X" * 99), "drops"),
        ("{{ '' if 'secret' in m.content else m.content }}", user("A secret."), "drops"),
        ("{{ m.content * (2 if 'echo' in m.content else 1) }}", user("An echo."), "repeats"),
        ("{{ m.content }}{{ '!' if loop.last }}", user("V"), "already seen"),
        (
            "{{ m.content if m.role != 'user' or loop.first or loop.revindex < 4 else '[old]' }}",
            user("V"),
            "rewrites user messages",
        ),
        ("{{ m.content if loop.last or m.role != 'tool' }}", result("X"), "rewrites tool messages"),
        (
            "{{ raise_exception('No tools.') if m.role == 'tool' }}{{ m.content }}",
            result("X"),
            "No tools",
        ),
    ],
)
def test_a_template_that_cannot_be_appended_to_says_why(start, tmp_path, body, new, cause):
    rollout = start(Model(tmp_path, "qwen3", source=chatml(body))).client.start_rollout()
    rollout.generate([user("U")])
    with pytest.raises(TemplateRefusedError, match=cause):
        rollout.generate([new])


def test_older_mistral_templates_work_with_no_system_message_and_no_tools(start):
    stack = start("mistral_nemo")
    stack.engine.say("A</s>", "B</s>")
    rollout = stack.client.start_rollout()
    history = [user("U"), rollout.generate([user("U")]).message, user("V")]
    rollout.generate(history[-1:])
    assert stack.engine.prompt() == stack.model.render(history)


@pytest.mark.parametrize(
    "escape",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].pop('role') }}",
        "{{ messages[0].get.__self__.clear() }}",
        "{{ 'a'.strip.__self__.__class__.__mro__ }}",
        "{{ '{0.__class__.__mro__}'.format(1) }}",
        "{{ namespace(f='{0.__class__.__mro__}'.format).f(1) }}",
        "{{ namespace().__class__.__mro__ }}",
        "{{ (messages[0] | attr('clear'))() }}",
        "{{ (messages | map(attribute='clear') | first)() }}",
        "{% macro f() %}{% endmacro %}{{ f._func() }}",
        "{{ namespace()._Namespace__attrs.items() }}",
        "{% for m in messages %}{{ loop._iterator.x }}{% endfor %}",
        "{% include 'pyproject.toml' %}",
    ],
)
def test_templates_run_sandboxed(start, tmp_path, escape):
    with pytest.raises(TemplateRefusedError, match=r"unsafe|no loader"):
        start(Model(tmp_path, "qwen3", source=chatml(before=escape)))


def test_the_sandboxes_short_cuts_render_as_transformers_does(start, tmp_path):
    source = chatml(
        before="{% set ns = namespace(a=1) %}{% macro f(x, y=2) %}{{ x }}{{ y }}"
        "{{ caller() if caller }}{% endmacro %}",
        body="{{ m.content }}{{ ns.a }}{{ ns.b is defined }}{{ m.b is defined }}{{ m.get('b', 3) }}"
        "{{ m.keys() | list }}{{ loop.previtem is defined }}{{ f(m.role.split('s', maxsplit=1)) }}"
        "{% call f(1, y=5) %}c{% endcall %}{{ ['é', 1.0] | tojson }}{{ [1] | tojson(indent=0) }}"
        "{{ 'é' | tojson(ensure_ascii=true) }}{{ {'b': 1, 'a': 2} | tojson(sort_keys=true) }}",
    )
    stack = start(Model(tmp_path, "qwen3", source=source))
    stack.client.start_rollout().generate([system("S"), user("U")])
    assert stack.engine.prompt() == stack.model.render([system("S"), user("U")])


def test_a_models_own_code_is_never_run(tmp_path, capsys):
    folder = Model(tmp_path / "model", "qwen3").folder
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = '{"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}'
    (folder / "config.json").write_text(f'{{"model_type": "own", "auto_map": {classes}}}')

    assert main(["serve", "--model", str(folder), "--store", str(tmp_path / "a.db")]) == 2
    assert "custom code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_a_rollout_keeps_its_clock_through_a_rebuild(start, tmp_path):
    source = chatml(before="{{ strftime_now('%H:%M:%S.%f') }}")
    stack = start(Model(tmp_path, "qwen3", source=source), limits={"cache_bytes": 1})
    rollout = stack.client.start_rollout()
    rollout.generate([user("U")])
    rollout.generate([user("V")], replace_history=True)
    assert stack.engine.prompt(0).replace("U", "V") == stack.engine.prompt(1)


def test_a_base_models_missing_stop_token_is_taken_from_its_template(start, tmp_path):
    model = Model(tmp_path, "qwen3", stops=["<|endoftext|>"], eos="<|endoftext|>")
    reply = start(model).client.start_rollout().generate([system("S"), user("U")])
    assert (reply.content, reply.finish_reason) == ("Fine.", "stop")


def test_a_template_file_reads_the_same_with_crlf_and_a_byte_order_mark(start, models, tmp_path):
    model = models("qwen3")
    (tmp_path / "t.jinja").write_bytes(model.source.replace("\n", "\r\n").encode("utf-8-sig"))
    stack = start(chat_template=str(tmp_path / "t.jinja"))
    stack.client.start_rollout(tools=TOOLS).generate([user("U")])
    assert stack.engine.prompt() == model.render([user("U")], TOOLS)


def test_doctor_prints_what_the_template_and_engine_support(models, capsys):
    model = models("gemma4_31b")
    with ScriptedEngine(model, shape="completions", processed=False, window=4096) as engine:
        assert main(["doctor", "--model", str(model.folder), "--engine", engine.url]) == 0
    found = dict(
        re.split(r"  +", line, maxsplit=1) for line in capsys.readouterr().out.splitlines()
    )

    assert (found["reasoning format"], found["tool-call format"]) == ("gemma", "gemma")
    assert found["several tool results"] == "supported"
    assert found["text beside a tool call"].startswith("refused: The template moves a reply's text")
    assert found["engine"].endswith("(/v1/completions), window 4096, raw logprobs")


def test_doctor_fails_at_once_on_an_engine_that_is_away(models, capsys):
    url = f"http://127.0.0.1:{free_port()}"
    assert main(["doctor", "--model", str(models("qwen3").folder), "--engine", url]) == 2
    assert "is away" in capsys.readouterr().err


def test_serve_warns_of_what_doctor_would_report(start, caplog):
    start("phi4")
    assert "The template refuses tools; a tool result; " in caplog.text


def test_sampled_reasoning_survives_a_rebuild_on_a_template_that_cannot_write_it(start):
    stack, stop = start("deepseek_r1_0528"), "<｜end▁of▁sentence｜>"
    stack.engine.say(f"A{stop}", f"<think>\nR\n</think>\nB{stop}")
    rollout = stack.client.start_rollout()
    rollout.generate([user("U")])
    rollout.generate([result("X")])
    rollout.generate([user("V")], compact={"steps": [{"drop_turns": {"keep": 1}}]})
    assert f"U<｜Assistant｜><think>\nR\n</think>\nB{stop}<｜User｜>V" in stack.engine.prompt()


def test_what_a_template_writes_between_text_and_stop_is_not_content(start, tmp_path):
    source = chatml("{{ m.content }}{{ '[END]' if m.role == 'assistant' }}")
    stack = start(Model(tmp_path, "qwen3", source=source))
    stack.engine.say("A[END]<|im_end|>")
    assert stack.client.start_rollout().generate([user("U")]).content == "A"


def test_a_threshold_that_comes_as_an_option_is_honoured(start, tmp_path):
    stack = start(
        Model(
            tmp_path,
            "qwen3",
            source=chatml(prompt="{{ 'Now: ' if last and messages | length > last }}"),
        )
    )
    rollout = stack.client.start_rollout(chat_template_kwargs={"last": 30})
    for _ in range(16):
        rollout.generate([user("U")])
    assert [stack.engine.prompt(n).endswith("Now: ") for n in (14, 15)] == [False, True]


def test_a_template_that_runs_only_with_tools_can_be_served(start, models, tmp_path):
    source = "{% for tool in tools %}{% endfor %}" + models("qwen3").source
    rollout = start(Model(tmp_path, "qwen3", source=source)).client.start_rollout(tools=TOOLS)
    assert [rollout.generate([user("U")]).content for _ in range(2)] == ["Fine."] * 2


def test_a_template_that_writes_into_its_tools_is_refused(start, models, tmp_path):
    write = "{% for t in tools or [] %}{% set t.note %}{{ t.note }}!{% endset %}{% endfor %}"
    with pytest.raises(TemplateRefusedError, match="changes the tools"):
        start(Model(tmp_path, "qwen3", source=models("qwen3").source + write))


def test_a_reply_that_was_all_reasoning_can_lose_it_where_empty_replies_are_refused(start):
    stack = start("mistral_large_4")
    stack.engine.say("[THINK]R[/THINK]</s>")
    rollout = stack.client.start_rollout(strategy="drop-history-reasoning")
    rollout.generate([user("U")])
    rollout.generate([user("V")])
    assert stack.engine.prompt().endswith("[INST]U[/INST]</s>[INST]V[/INST]")
