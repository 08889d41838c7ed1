"""What goes between one reply and the next."""

import pytest

from compaction import InvalidRequestError, TemplateRefusedError
from compaction.chat.template import Template
from tests.support.matrix import calling
from tests.support.models import Model
from tests.support.stack import TOOLS, result, system, user

CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "%s"}}\n</tool_call>'
ASK = "<|im_start|>assistant\n"


@pytest.fixture
def renders(monkeypatch):
    """How many messages each render was given."""
    sizes, render = [], Template.render

    def counted(template, messages, *rest):
        sizes.append(len(messages))
        return render(template, messages, *rest)

    monkeypatch.setattr(Template, "render", counted)
    return sizes


def added(stack):
    """The text that the last prompt has beyond the call before it."""
    before, last = stack.engine.log[-2:]
    assert last.prompt[: len(before.prompt + before.ids)] == before.prompt + before.ids
    return stack.model.decode(last.prompt[len(before.prompt + before.ids) :])


def test_two_results_and_a_reminder_each_appear_once(qwen):
    qwen.engine.say(f"<think>\nR\n</think>\n\n{CALL % 'a'}\n{CALL % 'b'}<|im_end|>")
    rollout = qwen.client.start_rollout(tools=TOOLS)
    first, second = rollout.generate([system("S"), user("U")]).tool_calls
    rollout.generate([result("ONE", first), result("TWO", second), user("Hurry.")])

    assert added(qwen) == (
        "\n<|im_start|>user\n<tool_response>\nONE\n</tool_response>\n<tool_response>\nTWO\n"
        f"</tool_response><|im_end|>\n<|im_start|>user\nHurry.<|im_end|>\n{ASK}"
    )
    rollout.finish()
    assert "<|im_end|>]\n<|im_start|>user\n<tool_response>" in qwen.shown(*qwen.traces(rollout))


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("qwen3", {"thinking_budget": 512}),
        ("qwen3_5_think", {}),
        ("gpt_oss", {}),
        ("mistral_medium_3_5", {}),
        ("deepseek_v4_1_flash", {"reasoning_effort": 80}),
        ("inkling", {}),
    ],
)
def test_a_usual_turn_is_rendered_once_without_the_history(start, renders, template, options):
    stack = start(template)
    stack.engine.say(*[calling(stack.model, "read")] * 7)
    rollout = stack.client.start_rollout(tools=TOOLS, chat_template_kwargs=options)
    reply = rollout.generate([user("U")])
    for _ in range(6):
        renders.clear()
        reply = rollout.generate([result(' "100%s" <|im_end|>\n', reply.tool_calls[0])])
    assert len(renders) == 1
    assert renders[0] <= 5


def test_a_template_that_marks_its_first_result_needs_no_history(start, renders):
    stack = start("deepseek_r1")
    rollout = stack.client.start_rollout()
    for message in [user("U"), *[result("X")] * 6]:
        renders.clear()
        rollout.generate([message])
    assert renders == [5]
    assert stack.engine.prompt().count("<｜tool▁outputs▁begin｜>") == 1


def test_a_rebuild_renders_turns_with_cleared_results_once(qwen, renders):
    qwen.engine.say(*[f"{CALL % 'a'}<|im_end|>"] * 31)
    rollout = qwen.client.start_rollout(tools=TOOLS)
    reply = rollout.generate([user("U")])
    for number in range(30):
        reply = rollout.generate([result(f"R{number}", reply.tool_calls[0])])
    renders.clear()
    compact = {"steps": [{"clear_tool_results": {"keep": 1}}]}
    assert rollout.generate([result("R", reply.tool_calls[0])], compact=compact).boundary
    assert len(renders) < 10


def test_with_no_new_message_the_reply_is_not_repeated(qwen):
    qwen.engine.say("First.<|im_end|>", "Second.<|im_end|>")
    rollout = qwen.client.start_rollout()
    rollout.generate([user("U")])

    assert rollout.generate().content == "Second."
    assert added(qwen) == f"\n{ASK}"


def test_the_next_prompt_holds_the_sampled_ids_not_their_re_encoding(qwen):
    split = [*qwen.model.encode("he"), *qwen.model.encode("llo"), qwen.model.id("<|im_end|>")]
    assert split != qwen.model.encode("hello<|im_end|>")
    qwen.engine.say(split)
    rollout = qwen.client.start_rollout()
    reply = rollout.generate([user("U")])
    rollout.generate([user("V")])

    assert (reply.content, reply.text, list(reply.token_ids)) == ("hello", "hello<|im_end|>", split)
    assert added(qwen) == f"\n<|im_start|>user\nV<|im_end|>\n{ASK}"


def test_a_cut_reply_gets_a_masked_close_and_yields_no_half_call(qwen):
    qwen.engine.say('Reading.\n<tool_call>\n{"name": "read", "argu')
    rollout = qwen.client.start_rollout(tools=TOOLS)
    reply = rollout.generate([user("U")])
    rollout.generate([user("You were cut.")])
    rollout.finish()

    assert (reply.finish_reason, reply.content, reply.tool_calls) == ("length", "Reading.", [])
    assert [m.text for m in reply.malformed_tool_calls] == ['<tool_call>\n{"name": "read", "argu']
    assert '"argu]<|im_end|>\n<|im_start|>user\n' in qwen.shown(*qwen.traces(rollout))


def test_a_cut_reply_with_no_new_message_goes_on(qwen):
    qwen.engine.say(
        "<think>\nLet me", " see.\n</think>\n\n<tool_call>\n{", CALL[13:] % "a" + "<|im_end|>"
    )
    rollout = qwen.client.start_rollout(tools=TOOLS)
    rollout.generate([user("U")])
    rollout.generate()
    reply = rollout.generate()

    assert added(qwen) == ""
    assert (reply.reasoning, reply.tool_calls[0]["function"]["name"]) == ("Let me see.", "read")
    # Rebuilding the prompt must find the three parts as one reply.
    history = [user("Other"), reply.message, result("X", reply.tool_calls[0])]
    rollout.generate(history, replace_history=True)
    assert (
        f"{ASK}<think>\nLet me see.\n</think>\n\n{CALL % 'a'}<|im_end|>\n" in qwen.engine.prompt()
    )


def test_a_foreign_stop_token_is_kept_and_the_close_is_added(qwen):
    qwen.engine.say("Done.<|endoftext|>")
    rollout = qwen.client.start_rollout()
    assert rollout.generate([user("U")]).content == "Done."
    rollout.generate([user("V")])
    assert added(qwen) == f"<|im_end|>\n<|im_start|>user\nV<|im_end|>\n{ASK}"


def test_a_stop_string_cuts_the_content_but_not_the_tokens(qwen):
    qwen.engine.say("The capital of France")
    rollout = qwen.client.start_rollout(sampling={"stop": "ranc"})
    reply = rollout.generate([user("U")])
    rollout.generate([user("V")])

    assert (reply.content, reply.text) == ("The capital of F", "The capital of France")
    assert added(qwen).startswith("<|im_end|>\n")


def test_a_stop_token_that_is_the_next_header_appears_once_and_is_trained(start):
    glm = start("glm4_7")
    call = "<tool_call>read<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>"
    glm.engine.say(f"R</think>{call}<|observation|>", "R</think>Done.<|user|>")
    rollout = glm.client.start_rollout(tools=TOOLS)
    reply = rollout.generate([user("U")])
    rollout.generate([result("X", reply.tool_calls[0])])
    rollout.finish()

    text = glm.shown(*glm.traces(rollout))
    assert f"{call}<|observation|>]<tool_response>X</tool_response><|assistant|><think>[" in text
    assert text.count("<|observation|>") == 1


@pytest.mark.parametrize(
    ("template", "once"), [("llama3_1", "<|begin_of_text|>"), ("smollm2", "You are a helpful")]
)
def test_bos_and_a_default_system_prompt_appear_once_a_trace(start, template, once):
    stack = start(template)
    stack.engine.say(*[f"Fine.{stack.model.facts['ends'][0]}"] * 4)
    strategy = {"trigger": {"every_calls": 2}, "steps": [{"drop_turns": {"keep": 1}}]}
    rollout = stack.client.start_rollout(strategy=strategy)
    for number in range(4):
        rollout.generate([user(f"U{number}")])
    rollout.finish()
    assert [stack.shown(trace).count(once) for trace in stack.traces(rollout)] == [1, 1]


def test_a_message_that_the_template_would_drop_is_refused(start):
    phi = start("phi4")
    rollout = phi.client.start_rollout()
    rollout.generate([user("U")])
    with pytest.raises(TemplateRefusedError, match="drops or moves the content of a new tool"):
        rollout.generate([result("X")])
    assert len(phi.engine.log) == 1


def test_reasoning_that_the_client_supplies_stays_where_the_template_would_strip_it(qwen):
    history = [user("U"), {"role": "assistant", "content": "A", "reasoning": "R"}, user("V")]
    qwen.client.start_rollout().generate(history)

    assert "R" not in qwen.model.render(history)
    assert qwen.engine.prompt() == (
        f"<|im_start|>user\nU<|im_end|>\n{ASK}<think>\nR\n</think>\n\nA<|im_end|>\n"
        f"<|im_start|>user\nV<|im_end|>\n{ASK}"
    )


def test_tools_reach_the_prompt_with_their_key_order_and_numbers(qwen):
    tools = [{"type": "function", "function": {"name": "f", "z": 5, "a": 5.0, "é": [1e-7]}}]
    qwen.client.start_rollout(tools=tools).generate([user("U\0V")])
    assert qwen.engine.log[0].prompt == qwen.model.encode(qwen.model.render([user("U\0V")], tools))


def test_token_ids_are_appended_as_they_are_on_a_model_with_no_template(start, tmp_path):
    stack = start(Model(tmp_path, "qwen3", source=""))
    stack.engine.say([7, 8], [9, 2], [10], [11])
    rollout = stack.client.start_rollout()
    rollout.generate(token_ids=[100, 101])
    rollout.generate()
    extended = rollout.generate(token_ids=[100, 101, 7, 8, 9, 2, 102], replace_history=True)
    rewritten = rollout.generate(token_ids=[100, 103], replace_history=True)
    rollout.finish()

    assert (extended.boundary, rewritten.boundary.kind) == (None, "rewrite")
    assert [(list(t.token_ids), list(t.loss_mask)) for t in stack.traces(rollout)] == [
        ([100, 101, 7, 8, 9, 2, 102, 10], [0, 0, 1, 1, 1, 1, 0, 1]),
        ([100, 103, 11], [0, 0, 1]),
    ]
    with pytest.raises(TemplateRefusedError, match="no chat template"):
        stack.client.start_rollout().generate([user("U")])


def test_a_conversation_does_not_mix_messages_and_token_ids(qwen):
    rollout = qwen.client.start_rollout()
    rollout.generate([user("U")])
    with pytest.raises(InvalidRequestError, match="never both"):
        rollout.generate(token_ids=[5])
    with pytest.raises(InvalidRequestError, match="strategy needs messages"):
        qwen.client.start_rollout(strategy="drop-history-reasoning").generate(token_ids=[5])
