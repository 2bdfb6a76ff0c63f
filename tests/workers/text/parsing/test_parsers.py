"""Telling reasoning and calls from text, in each family's markup."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from muster.common.protocol.generation import Chat, JsonFormat, Message, OutputFormat, Sampling, Text
from muster.workers.text.formats.known import SYNTAXES
from muster.workers.text.parsing.format_parser import FormatParser
from muster.workers.text.parsing.parts import Parts
from tests.support.replies import TOOLS, Reply, deltas_of, gathered, read

ARGUMENTS = '{"text": "a } \\" </tool_call> 🦩", "items": [{"b": []}]}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", ARGUMENTS), ("g", "{}")]
XML = (
    '<tool_call>\n<function=f>\n<parameter=text>\n 12 "<b>"\n\n</parameter>\n<parameter=count>\n12\n</parameter>\n'
    "<parameter=on>\nTrue\n</parameter>\n<parameter=items>\n[1, 2]\n</parameter>\n<parameter=note>\n7\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>"
)
XML_CALLS = [("f", '{"text": " 12 \\"<b>\\"\\n", "count": 12, "on": true, "items": [1, 2], "note": "7"}'), ("g", "{}")]

CASES = [
    (
        "generic",
        f"Let me see.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n",
        Reply("Let me see.", BOTH),
    ),
    ("generic", "<think>Not known here</think> a < b \n", Reply("<think>Not known here</think> a < b \n")),
    (
        "hermes",
        f"<think>\nA <tool_call>?\n</think>\n\n<tool_call>{G}</tool_call> Done",
        Reply("Done", BOTH[1:], "A <tool_call>?"),
    ),
    ("hermes", " Write <tool_call> or <think>.", Reply(" Write <tool_call> or <think>.")),
    ("hermes", '<tool_call>{"arguments": {"count": 1}, "name": "f"}', Reply("", [("f", '{"count": 1}')])),
    (
        "hermes",
        '<tool_call>{"name": "f", "arguments": "{\\"on\\":true}"}</tool_call>',
        Reply("", [("f", '{"on":true}')]),
    ),
    ("hermes", '<tool_call>{"name": "unknown"}</tool_call>', Reply("", [("unknown", "{}")])),
    ("hermes", '<tool_call>{"name": 5}</tool_call>', Reply('<tool_call>{"name": 5}</tool_call>')),
    ("qwen_xml", f"Hm.\n</think>\n\nNow:\n\n{XML}", Reply("Now:", XML_CALLS, "Hm.")),
    ("llama", f"<|python_tag|>{F}; {G}".replace('"arguments"', '"parameters"'), Reply("", BOTH)),
    ("llama", '{"type": "function", "name": "g", "parameters": {}}', Reply("", BOTH[1:])),
    ("llama", '{"name": "Ada", "parameters": {}}', Reply('{"name": "Ada", "parameters": {}}')),
    ("llama", '{"name": "f", "age": 3}', Reply('{"name": "f", "age": 3}')),
    ("llama", '{"name": "f"}', Reply('{"name": "f"}')),
    ("llama", f"Write {G}", Reply(f"Write {G}")),
    ("mistral_list", f'[TOOL_CALLS] [{F}, {G[:-1]}, "id": "abcdefghi"}}]', Reply("", BOTH)),
    (
        "mistral_args",
        f"[THINK]Hm[/THINK]Now[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{{}}",
        Reply("Now", BOTH, "Hm"),
    ),
    (
        "own",
        f"<ponder>\nHm, so\n</ponder>\nNow <|im_start|>then <use f>{ARGUMENTS}</use><use g>{{}}</use>",
        Reply("Now then", BOTH, "Hm, so"),
    ),
    ("own", "<use f> is broken</use> and on", Reply("<use f> is broken</use> and on")),
    ("hermes", '<tool_call>\n{"name": "g", "arguments": null}\n</tool_call>', Reply("", BOTH[1:])),
    ("hermes", '<tool_call>\n{"arguments": null, "name": "g"}\n</tool_call>', Reply("", BOTH[1:])),
    ("mistral_args", "[TOOL_CALLS]g[ARGS][TOOL_CALLS]g[ARGS]null", Reply("", 2 * BOTH[1:])),
    ("qwen_xml", "</think>Now:\n" + XML.replace("<tool_call>\n", ""), Reply("Now:", XML_CALLS)),
    ("qwen_xml", "</think>" + XML.replace("\n</parameter>", ""), Reply("", XML_CALLS)),
    ("qwen_xml", "</think>Write <function=name> there.", Reply("Write <function=name> there.")),
    (
        "qwen_xml",
        "</think><function=f>\n<parameter=note>\n<parameter=text>\n<a>\n</function>\n<parameter</function>",
        Reply("", [("f", '{"note": "", "text": "<a>\\n</function>\\n<parameter"}')]),
    ),
]


@pytest.mark.parametrize(("family", "text", "expected"), CASES)
def test_a_reply_is_read_and_resumes_after_any_token(like, family, text, expected):
    deltas = read(like(family), text)
    assert gathered(deltas) == expected
    assert deltas[-1].finish.reason == ("tool_calls" if expected.calls else "stop")
    ids = [piece.id for delta in deltas for piece in delta.tool_calls if piece.id]
    assert len(set(ids)) == len(expected.calls)
    for moves_at in range(len(deltas)):
        assert read(like(family), text, moves_at=moves_at) == deltas


@pytest.mark.parametrize("case", [0, 8, 9, 15, 16])
def test_arguments_stream(like, case):
    family, text, _ = CASES[case]
    assert sum(bool(delta.tool_calls) for delta in read(like(family), text)) > 10


FRAGMENTS = [
    *"<tool_call> </tool_call> <think> </think> <function=f> </function> <parameter=text> </parameter>".split(),  # noqa: SIM905
    *["\n<parameter=count>", "null"],
    *["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", F, G, '{"name": "f"', ', "arguments": ', *'{}[]",;<f \n\\'],
]


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    st.sampled_from(["tagged", "llama", "mistral_list"]),
    st.integers(1, 5),
)
def test_how_a_text_is_cut_changes_nothing_and_text_without_markup_is_kept(text, syntax, step):
    def parse(pieces):
        parts = Parts((), "id", takes_one_call=False)
        reader = FormatParser(parts, OutputFormat(TOOLS, SYNTAXES[syntax], ("<think>", "</think>")), is_formatted=False)
        for piece in pieces:
            reader.feed(piece)
        reader.finish(is_cut_short=False)
        said, reasoning, calls = parts.take()
        return (
            said,
            reasoning,
            [(call.index, each) for call in calls for each in [call.name] * bool(call.id) + [*call.arguments]],
        )

    said, _, calls = whole = parse([text])
    assert parse(text[at : at + step] for at in range(0, len(text), step)) == whole
    if not calls and "<think>" not in text and "<|python_tag|>" not in text:
        assert said == text


def test_a_call_that_is_cut_short_does_not_look_complete(like):
    deltas = read(like("qwen_xml"), "</think><tool_call>\n<function=f>\n<parameter=count>\n1\n</parameter>", "length")
    assert (gathered(deltas).calls, deltas[-1].finish.reason) == ([("f", '{"count": 1')], "length")
    assert (
        gathered(read(like("generic"), '<tool_call>\n{"na', "length", tools=replace(TOOLS, choice="required")))
        == Reply()
    )


def test_a_continued_message_keeps_its_space(like):
    processor, chat = like("own"), Chat([Message("user", "Hi"), Message("assistant", "Hello")], TOOLS, "continuation")
    sampling = processor.with_output_format(Sampling(seed=0), chat, prompt := processor.encode(chat, 999))
    assert gathered(deltas_of(processor, prompt, sampling, processor.encode(Text(" world"), 9))) == Reply(" world")


def test_without_parallel_calls_the_reply_ends_with_the_first(like):
    deltas = read(like("generic"), CASES[0][1], tools=replace(TOOLS, parallel=False))
    assert (gathered(deltas).calls, deltas[-1].finish.reason) == (BOTH[:1], "tool_calls")


def test_a_stop_string_applies_to_the_text_alone(like):
    deltas = read(like("hermes"), f"<think>a</think>b<tool_call>{F}</tool_call>cad", stop=("a", "bc"))
    assert (gathered(deltas), deltas[-1].finish.stop) == (Reply("bc", BOTH[:1], "a"), "a")


def test_markers_inside_a_formatted_reply_are_its_own(like):
    text = '{"a": " <tool_call>{\\"name\\": \\"g\\"}"}'
    assert gathered(read(like("hermes"), text, json_format=JsonFormat())) == Reply(text)


def test_nothing_is_parsed_that_the_chat_did_not_ask_for(like):
    call = f"<tool_call>{G}</tool_call>"
    assert gathered(read(like("hermes"), call, tools=replace(TOOLS, choice="none"))) == Reply(call)
    assert gathered(read(like("qwen_xml"), "Hello", effort="none")) == Reply("Hello")
    assert gathered(read(like("qwen_xml"), "Hello", effort="high")) == Reply(reasoning="Hello")
