import re
from dataclasses import dataclass, field
from functools import cache
from html.parser import HTMLParser

import pytest

from compaction.chat import pinned as pinning
from compaction.cli.main import main
from tests.support.models import SENTENCEPIECE, Model
from tests.support.stack import TOOLS, free_port, result, user

CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'
EVERY_TWO = {"trigger": {"every_calls": 2}, "steps": [{"drop_turns": {"keep": 1}}]}
HOSTILE = '\x1b[2J\x9b\x07\r\u202e[/x][red]:x:"></title><script>x</script><img src=x>'
SPELLED_OUT = r'\x1b[2J\x9b\x07\r\u202e[/x][red]:x:"></title><script>x</script><img src=x>'

load_once = cache(pinning.Tokenizer)


@dataclass
class Element:
    tag: str
    attributes: dict
    text: str = ""
    classes: list = field(default_factory=list)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.size, self.elements, self._open = len(source), [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.elements.append(Element(tag, dict(attrs), "", dict(attrs).get("class", "").split()))
        if tag != "meta":
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, data):
        for element in self._open:
            element.text += data

    def find(self, tag, *classes):
        return [e for e in self.elements if e.tag == tag and set(classes) <= set(e.classes)]

    def texts(self, tag, *classes):
        return [element.text for element in self.find(tag, *classes)]

    def tokens(self):
        return [element for element in self.find("i") if "title" in element.attributes]


@pytest.fixture
def show(qwen, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(pinning, "Tokenizer", load_once)  # Loading one takes half a second.

    def show(*arguments, address=qwen.address, status=0):
        assert main(["show", "--address", address, *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return err if status else out

    return show


@pytest.fixture
def page(show, tmp_path):
    def page(rollout, **options):
        show(rollout.rollout_id, "--html", tmp_path / "page.html", **options)
        return Page((tmp_path / "page.html").read_text(encoding="utf-8"))

    return page


def play(stack, calls, strategy=EVERY_TWO, padding=""):
    stack.engine.say(*(f"<think>\nR{n}\n</think>\n\nA{n}\n{CALL}<|im_end|>" for n in range(calls)))
    rollout = stack.client.start_rollout(tools=TOOLS, strategy=strategy)
    replies = [rollout.generate([user("TASK")])]
    replies += [rollout.generate([result(f"T{n}{padding}")]) for n in range(calls - 1)]
    rollout.finish(reward=0.5)
    return rollout, replies


def test_the_list_holds_one_runs_rollouts_and_tells_no_reward_from_zero(qwen, show):
    done = qwen.client.start_rollout("done", run="listed", group_id="g", group_size=2)
    done.generate([user("U")])
    done.finish(reward=0)
    qwen.client.start_rollout("long" * 100, run="listed")
    qwen.client.start_rollout("elsewhere")

    assert [line.split()[:6] for line in show("--run", "listed").splitlines()] == [
        ["rollout", "run", "group", "status", "reward", "calls"],
        ["done", "listed", "g", "completed", "0", "1"],
        ["long" * 100, "listed", "-", "open", "none", "0"],
    ]
    assert "elsewhere" in show("--model", "/no/tokenizer/is/needed")
    assert show("--run", "typo") == "No rollouts in the run 'typo'.\n"


def test_the_terminal_shows_calls_boundaries_and_what_they_removed(qwen, show):
    rollout, replies = play(qwen, 3)
    out, boundary = show(rollout.rollout_id), replies[2].boundary

    sizes = f"{boundary.tokens_before} -> {boundary.tokens_after} tokens"
    sampled = len(qwen.engine.log[2].ids)
    assert f"== compaction boundary (trigger: every_calls): {sizes}\n" in out
    assert f"drop_turns: 2 messages, {sizes}\n" in out
    assert "- tool message, 2 characters: T0\n" in out
    assert (
        f"call 3  action, {boundary.tokens_after} prompt + {sampled} sampled\n"
        '  tool      T1\n  reasoning R2\n  reply     A2\n  tool call read {"path": "a"}\n'
    ) in out
    assert re.findall(r"⟦<think>\\n(R\d)", out) == ["R0", "R1", "R2"]


def test_the_page_holds_each_traces_text_with_its_mask_and_logprobs(qwen, page):
    rollout, _ = play(qwen, 3)
    shown, log = page(rollout), qwen.engine.log

    whole = "".join(qwen.model.decode(trace.token_ids) for trace in qwen.traces(rollout))
    assert "".join(shown.texts("div", "tokens")) == whole
    assert shown.texts("div", "trained") == [qwen.model.decode(logged.ids) for logged in log]
    logprobs = [logprob for logged in log for logprob in logged.logprobs]
    for token, logprob in zip(shown.tokens(), logprobs, strict=True):
        assert float(token.attributes["title"]) == pytest.approx(logprob, rel=0.01)
        assert token.classes[0] == f"s{sum(logprob <= -edge for edge in (0.1, 0.5, 1, 2, 4))}"


def test_the_chart_is_to_scale_and_marks_the_boundary(qwen, page):
    shown = page(play(qwen, 3)[0])

    heights = [float(bar.attributes["height"][:-1]) for bar in shown.find("rect", "prompt")]
    scales = [h / len(logged.prompt) for h, logged in zip(heights, qwen.engine.log, strict=True)]
    assert scales == pytest.approx([scales[0]] * 3, rel=0.001)
    assert [line.attributes["x1"] for line in shown.find("line", "compaction")] == ["83.333%"]
    assert shown.texts("td")[-1] == "T0"
    links = {link.attributes["href"] for link in shown.find("a")} - {"#"}
    assert links == {"#" + article.attributes["id"] for article in shown.find("article")}


def test_hostile_text_stays_text_everywhere(qwen, show, page):
    qwen.engine.say(*[f"{HOSTILE}<|im_end|>"] * 3)
    rollout = qwen.client.start_rollout(HOSTILE, run=HOSTILE, group_id=HOSTILE, group_size=1)
    agent = rollout.conversation(HOSTILE)
    agent.generate([user(HOSTILE)], call_id=HOSTILE)
    agent.generate([user(HOSTILE)])
    agent.generate([user(HOSTILE)], compact={"steps": EVERY_TWO["steps"]})
    rollout.finish(metadata={HOSTILE: HOSTILE})
    listed, printed, shown = show("--run", HOSTILE), show(HOSTILE), page(rollout)

    assert listed.count(SPELLED_OUT) == 3
    for label in ["rollout ", "user      ", "reply     ", "characters: ", "conversation "]:
        assert label + SPELLED_OUT in printed
    assert shown.texts("h1") == [f"rollout {SPELLED_OUT}"]
    assert shown.texts("div", "trained") == [f"{SPELLED_OUT}<|im_end|>"] * 3
    assert not shown.find("script") + shown.find("img")
    for text in [listed, printed, *shown.texts("html")]:
        assert text.replace("\n", "").isprintable()


def test_the_page_loads_nothing_and_forbids_loading(qwen, page):
    shown = page(play(qwen, 1)[0])

    policies = [m.attributes["content"] for m in shown.find("meta") if "http-equiv" in m.attributes]
    assert policies[0].startswith("default-src 'none'; img-src data:; style-src 'unsafe-inline';")
    assert not [element for element in shown.elements if "src" in element.attributes]
    assert not re.search(r"url\(|@import", shown.texts("style")[0])


def test_characters_split_across_tokens_or_calls_read_correctly(qwen, show, page):
    text = "鬱蒼 👩‍💻 naïve"
    ids = qwen.model.encode(text)
    assert qwen.model.decode(ids[:1]) == "\ufffd"
    qwen.engine.say(ids, ids[:1], ids[1:])
    rollout = qwen.client.start_rollout()
    rollout.generate([user("U")])
    rollout.generate([user("U")])
    rollout.generate()
    shown = page(rollout)

    assert shown.texts("div", "trained") == [text, "", text]
    assert sum(len(t.attributes["title"].split()) for t in shown.tokens()) == 2 * len(ids)
    assert f"⟦{text}⟧" in show(rollout.rollout_id)


def test_bytes_that_never_make_a_character_are_still_shown(qwen, page):
    ids = qwen.model.encode("鬱")[:1] * 100
    qwen.engine.say(ids)
    rollout = qwen.client.start_rollout()
    rollout.generate([user("U")])
    assert page(rollout).texts("div", "trained") == ["\ufffd" * 100]


def test_a_raw_conversation_keeps_its_sentencepiece_spaces(start, show, page, tmp_path):
    stack = start(Model(tmp_path / "model", "qwen3", base=SENTENCEPIECE, source=""))
    stack.engine.say("three four")
    rollout = stack.client.start_rollout()
    rollout.generate(token_ids=stack.model.encode("one two"))

    assert page(rollout, address=stack.address).texts("div", "tokens") == ["one two", " three four"]
    assert "  tokens    one two\n" in show(rollout.rollout_id, address=stack.address)


def test_branches_rewrites_and_sub_agents_are_told_apart(qwen, show, page):
    rollout = qwen.client.start_rollout()
    first = rollout.generate([user("U1")])
    rollout.generate([user("U2")])
    rollout.branch(first).generate([user("U3")])
    rollout.conversation("helper").generate([user("U4")])
    rollout.generate([user("U5")], replace_history=True)
    out, shown = show(rollout.rollout_id), page(rollout)

    assert "open (traces are as if it finished now)" in out
    assert re.search(r"== branch boundary: .*\ncall 3 .*, follows call 1\n", out)
    assert re.search(r"call 4 .*, conversation helper\n", out)
    assert re.search(
        r"== rewrite boundary \(changed the history\): .*\ncall 5 .*, follows call 2\n", out
    )
    assert [text.split(":")[0] for text in shown.texts("summary")[2:]] == [
        "trace 1, from the start",
        "trace 2, after a branch",
        "trace 3 (helper), from the start",
        "trace 4, after a rewrite",
    ]
    assert len(shown.find("rect", "other")) == 1


def test_excluded_calls_are_shown_but_not_as_trained(qwen, show, page):
    qwen.engine.say("A1<|im_end|>", "A2<|im_end|>", "A3<|im_end|>")
    rollout = qwen.client.start_rollout()
    one, two, three = (rollout.generate([user("U")]).call_id for _ in range(3))
    rollout.finish(exclude=[one, three], call_rewards={two: 0.25})
    out, shown = show(rollout.rollout_id), page(rollout)

    assert re.findall(r"sampled, (.*)", out) == ["excluded", "reward 0.25", "in no trace"]
    assert re.findall(r"⟦(A\d)", out) == ["A2"]
    assert shown.texts("div", "trained") == ["A2<|im_end|>"]
    assert shown.texts("div", "excluded") == ["A1<|im_end|>", "A3<|im_end|>"]


def test_a_malformed_tool_call_is_shown_with_its_error(qwen, show, page):
    qwen.engine.say("<tool_call>\n{oops\n</tool_call><|im_end|>")
    rollout = qwen.client.start_rollout(tools=TOOLS)
    error = rollout.generate([user("U")]).malformed_tool_calls[0].error

    assert re.search(rf"malformed .*oops.*{re.escape(error)}", show(rollout.rollout_id))
    assert page(rollout).texts("p", "malformed") == [f"malformed tool call: {error}"]


def test_a_rollout_with_no_calls_says_so(qwen, show, page):
    rollout = qwen.client.start_rollout()
    rollout.finish(status="failed")
    assert "0 calls, 0 traces, 0 trained tokens" in show(rollout.rollout_id)
    assert page(rollout).texts("p") == ["This rollout has no calls."]


def test_of_many_messages_the_terminal_shows_the_first_and_the_last(qwen, show):
    rollout = qwen.client.start_rollout()
    rollout.generate([user(f"U{n} " + "long " * 100) for n in range(10)])
    out = show(rollout.rollout_id)

    assert re.findall(r"  user      (U\d).*…\n", out) == ["U0", "U1", "U2", "U3", "U4", "U9"]
    assert "… 4 more messages\n" in out


def test_the_page_grows_with_the_calls_and_not_with_the_history_they_keep(qwen, page):
    strategy = {"trigger": {"every_calls": 1}, "steps": [{"drop_reasoning": {}}]}
    short, long = (play(qwen, calls, strategy, " padding" * 300)[0] for calls in (15, 30))
    shown = page(long)

    assert shown.size < 2.1 * page(short).size
    assert len(shown.texts("div", "trained")) == 30
    assert "left out: earlier traces hold these lines" in shown.texts("em")[-1]


def test_a_long_rollout_takes_three_lines_a_call_and_one_a_trace(qwen, show):
    out = show(play(qwen, 21, strategy={})[0].rollout_id)

    assert len(out.split("\n\n")[1].splitlines()) == 3 * 21
    assert '  tool      T19\n  tool call read {"path": "a"}\n' in out
    assert out.endswith("tokens trained, calls 1 to 21\n")


def test_another_tokenizer_is_refused_and_a_copy_of_the_pinned_one_is_not(qwen, show, tmp_path):
    rollout, _ = play(qwen, 1)
    pinned, file = (qwen.model.folder / "tokenizer.json").read_bytes(), tmp_path / "tokenizer.json"
    arguments = [rollout.rollout_id, "--model", tmp_path]

    assert "has no tokenizer.json" in show(*arguments, status=2)
    file.write_text("{}")
    assert "is broken" in show(*arguments, status=2)
    file.write_bytes(pinned.replace(b"<|im_start|>", b"<|other|>"))
    error = show(*arguments, "--html", tmp_path / "page.html", status=2)
    assert f"pinned {rollout.settings.tokenizer_digest[:12]}" in error
    assert not (tmp_path / "page.html").exists()
    file.write_bytes(pinned)
    assert "reply     A0" in show(*arguments)


def test_mistakes_are_named(qwen, show, tmp_path):
    rollout_id, address = qwen.client.start_rollout().rollout_id, f"127.0.0.1:{free_port()}"

    assert f"No service answers at {address}" in show(address=address, status=2)
    assert "'typo'" in show("typo", status=2)
    assert "--html needs a rollout" in show("--html", tmp_path / "page.html", status=2)
    assert "Cannot write" in show(rollout_id, "--html", tmp_path / "no/page.html", status=2)
