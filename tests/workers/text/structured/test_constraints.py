"""Grammars, followed by a model that picks at random among what they allow."""

import json
import re
import sys
import threading
from functools import partial

import jsonschema
import pytest

from muster.common.errors import RequestError
from muster.common.protocol.generation import JsonFormat, Pattern, Sampling, Text, Tool, Tools
from muster.workers.text.structured.constraints import Constraints
from muster.workers.text.tokenizer.detokenizer import TokenBytes
from tests.support import replies
from tests.support.replies import Reply, accepts, deltas_of, gathered, settled
from tests.support.schemas import VARIED, WEATHER, closed

SIZE = 49_200  # beyond the vocabulary, as many models' tables are
SCHEMAS = {"weather": WEATHER, "weather.all": VARIED[10], "ping": closed()}
OFFERED = tuple(
    Tool(name, parameters=None if name == "ping" else json.dumps(schema)) for name, schema in SCHEMAS.items()
)
STRICT = Tools(tuple(Tool(tool.name, None, tool.parameters, strict=True) for tool in OFFERED))
FAMILIES = ["hermes", "qwen_xml", "llama", "mistral_list", "mistral_args", "own", "generic"]
allowed, walk = partial(replies.allowed, size=SIZE), partial(replies.walk, size=SIZE)


def constraints_of(processor):
    return Constraints(processor.tokenizer.token_bytes, SIZE, [2])


@pytest.fixture(scope="module")
def constraints(smol):
    return constraints_of(smol)


@pytest.mark.parametrize("family", FAMILIES)
def test_required_and_named_calls_are_valid_in_every_syntax(like, family):
    processor, seen = like(family), set()
    constraints = constraints_of(processor)
    for seed in range(12):
        named = "weather.all" if seed % 4 == 0 else None
        prompt, sampling = settled(processor, Tools(OFFERED, "required", named))
        tags = sampling.markup.reasoning_tags
        thought = f"{'' if sampling.markup.opens_in_reasoning else tags[0]}Hm <tool_call>{tags[1]}" if tags else ""
        ids = walk(constraints, sampling, seed, processor.encode(Text(thought), 99))
        reply = gathered(deltas_of(processor, prompt, sampling, ids))
        assert (reply.text, reply.reasoning) == ("", "Hm <tool_call>" if tags else "")
        assert [name for name, _ in reply.calls] == [named] if named else reply.calls
        for name, arguments in reply.calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        seen.add(len(reply.calls) > 1)
    assert seen == {True, False}


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("generic", 'So: <tool_call>\n{"name": "weather", "arguments": ARGUMENTS}\n</tool_call>'),
        (
            "hermes",
            '<think>A <tool_call>?</think>\n\n<tool_call>\n{"name": "weather", "arguments": ARGUMENTS}\n</tool_call>',
        ),
        ("llama", '{"name": "weather", "parameters": ARGUMENTS}'),
        ("mistral_list", '[TOOL_CALLS][{"name": "weather", "arguments": ARGUMENTS}]'),
        ("mistral_args", "So[TOOL_CALLS]weather[ARGS]ARGUMENTS"),
    ],
)
def test_a_strict_tool_leaves_text_free_and_holds_its_calls(like, family, call):
    processor = like(family)
    constraints, (_, sampling) = constraints_of(processor), settled(processor, STRICT)
    assert accepts(processor, constraints, sampling, "Any text, <b> and {} too.")
    assert accepts(processor, constraints, sampling, call.replace("ARGUMENTS", '{"city": "Oslo", "unit": "C"}'))
    assert not accepts(processor, constraints, sampling, call.replace("ARGUMENTS", '{"city": "Oslo", "unit": "K"}'))


@pytest.mark.parametrize("family", ["hermes", "llama"])
def test_with_tools_and_a_format_the_reply_is_one_or_the_other(like, family):
    processor, kinds = like(family), set()
    constraints = constraints_of(processor)
    prompt, sampling = settled(processor, STRICT, effort="none", json_format=JsonFormat(json.dumps(VARIED[4])))
    for seed in range(40):
        reply = gathered(deltas_of(processor, prompt, sampling, walk(constraints, sampling, seed)))
        assert bool(reply.text) != bool(reply.calls)
        assert reply.calls or re.fullmatch(r"[A-Z]{2}-\d{3}", json.loads(reply.text)["code"])
        kinds.add(bool(reply.calls))
    assert kinds == {True, False}


@pytest.mark.parametrize(
    ("schema", "text", "is_allowed"),
    [
        ({"properties": {"a": {}}}, '{"a": 1, "b": 2}', False),
        ({"properties": {"a": {}}, "additionalProperties": True}, '{"a": 1, "b": 2}', True),
        ({"properties": {"a": {}}, "required": ["b"]}, '{"a": 1, "b": 2}', True),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, '{"a": 1, "b": 2}', True),
        ({"const": {"properties": {"a": 1}}}, '{"properties": {"a": 1}}', True),
        (closed(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}), '{"next": {"next": null}}', True),
    ],
)
def test_properties_that_a_schema_does_not_ask_for_are_left_out(smol, constraints, schema, text, is_allowed):
    assert accepts(smol, constraints, Sampling(seed=0, json_format=JsonFormat(json.dumps(schema))), text) == is_allowed


def test_wide_bounds_many_choices_and_tools_without_arguments(smol, constraints):
    wide = Sampling(seed=0, json_format=JsonFormat(json.dumps({"type": "integer", "maximum": 2**63 - 1})))
    assert accepts(smol, constraints, wide, "123") and not accepts(smol, constraints, wide, str(2**63))
    labels = Pattern(choices=("\x7f", *(f"label {n}" for n in range(5000))))
    assert accepts(smol, constraints, Sampling(seed=0, pattern=labels), "label 4321")
    _, sampling = settled(smol, Tools((Tool("now", parameters='{"type": "object", "properties": {}}'),), "required"))
    call = '<tool_call>\n{"name": "now", "arguments": %s}\n</tool_call>'
    assert accepts(smol, constraints, sampling, call % "{}") and not accepts(
        smol, constraints, sampling, call % '{"a": 1}'
    )


def test_a_call_cannot_slip_past_the_grammar_as_text_or_as_an_answer(like):
    mistral, llama, call = like("mistral_args"), like("llama"), '{"name": "weather", "parameters": {"city": 1}}'
    constraint = constraints_of(mistral).after(mistral.encode(Text("[TOOL_CALLS"), 99), settled(mistral, STRICT)[1])
    assert mistral.encode(Text("]"), 9)[0] not in allowed(constraint)
    prompt, sampling = settled(llama, STRICT, json_format=JsonFormat())
    assert gathered(deltas_of(llama, prompt, sampling, llama.encode(Text(call), 99))) == Reply(call)


def xml_call(name, key, value, opening="<tool_call>\n"):
    return f"{opening}<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize("limits", [{"maxLength": 100}, {"maxLength": 65_536}, {"maxLength": 300, "pattern": "^a"}])
def test_an_xml_string_may_have_a_long_limit_and_hold_other_tags(like, limits):
    processor, value = like("qwen_xml"), "a <b>\n<parameter=c>\n</param"
    tools = Tools((Tool("f", parameters=json.dumps(closed(text={"type": "string"} | limits))),), "required")
    constraints, (prompt, sampling) = constraints_of(processor), settled(processor, tools, effort="none")
    call = xml_call("f", "text", value)
    assert accepts(processor, constraints, sampling, call)
    reply = gathered(deltas_of(processor, prompt, sampling, processor.encode(Text(call), 99)))
    assert reply.calls == [("f", json.dumps({"text": value}))]
    for length in (100, 101):
        is_allowed = accepts(processor, constraints, sampling, xml_call("f", "text", "a" * length))
        assert is_allowed == (length <= limits["maxLength"])


def test_an_xml_call_without_its_outer_tag_is_held_to_its_schema_too(like):
    processor = like("qwen_xml")
    tools = Tools((Tool("f", None, json.dumps(closed(count={"type": "integer"})), strict=True),))
    constraints, (_, sampling) = constraints_of(processor), settled(processor, tools, effort="none")
    for opening in ("So: ", "So: <tool_call>\n"):
        assert accepts(processor, constraints, sampling, xml_call("f", "count", "12", opening))
        assert not accepts(processor, constraints, sampling, xml_call("f", "count", "many", opening))


def test_a_pattern_may_have_reasoning_tags_of_its_own(like):
    processor = like("hermes")
    prompt, sampling = settled(processor, None, pattern=Pattern("<think>a</think>b"))
    ids = walk(constraints_of(processor), sampling, 0)
    assert gathered(deltas_of(processor, prompt, sampling, ids)) == Reply("<think>a</think>b")


def test_a_model_may_reason_before_a_formatted_reply(like):
    processor = like("hermes")
    prompt, sampling = settled(processor, None, pattern=Pattern(choices=(" yes",)))
    for thought in ("<think>So?</think>", " "):
        ids = walk(constraints_of(processor), sampling, 0, processor.encode(Text(thought), 99))
        assert gathered(deltas_of(processor, prompt, sampling, ids)) == Reply(" yes", [], "So?" * (thought != " "))


@pytest.mark.parametrize("regex", [r"^\d{2}/\w\.$", "a|b\nc", "", r"(é|🦩)+\\", "<\\|im_end\\|>", r"[^\x00-\x7f]{2}"])
def test_a_regex_is_matched_in_any_vocabulary(tokenizer, regex):
    token_bytes, size = TokenBytes(tokenizer), tokenizer.get_vocab_size()
    constraints = Constraints(token_bytes, size, [tokenizer.token_to_id("<|im_end|>")])
    for seed in range(5):
        ids = walk(constraints, Sampling(seed=0, pattern=Pattern(regex)), seed, size=size)
        assert re.fullmatch(regex, b"".join(map(token_bytes.__getitem__, ids)).decode(), re.ASCII)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "strng"}, "Invalid type: strng"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#"}, "nothing can satisfy it"),
    ],
)
def test_a_bad_or_unsupported_schema_is_refused_with_its_cause(constraints, schema, cause):
    with pytest.raises(RequestError, match=f"The schema in `response_format` .*{cause}") as refusal:
        constraints.check(Sampling(seed=0, json_format=JsonFormat(json.dumps(schema))))
    assert refusal.value.problem.status == 400 and "start:" not in str(refusal.value)


def test_the_tool_at_fault_is_named_but_only_if_it_must_be_held(smol, constraints):
    offered = (*STRICT.offered, Tool("odd", parameters='{"properties": {"a": {"type": "strng"}}}'))
    constraints.check(settled(smol, Tools(offered))[1])
    constraints.check(settled(smol, Tools(offered, "required", "ping"))[1])
    with pytest.raises(RequestError, match="The schema of 'odd' in `tools`"):
        constraints.check(settled(smol, Tools(offered, "required"))[1])
    with pytest.raises(RequestError, match="The pattern in `structured_outputs`"):
        constraints.check(Sampling(seed=0, pattern=Pattern("a(")))


def test_other_threads_run_while_a_schema_compiles(constraints):
    """With a switch interval of a minute, this thread runs again only if the other lets go of the lock."""
    schema = json.dumps(closed(**{f"key{n}": {"type": "string", "pattern": f"^a{{{n}}}$"} for n in range(400)}))
    thread = threading.Thread(target=constraints.check, args=[Sampling(seed=0, json_format=JsonFormat(schema))])
    usual = sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        thread.start()
        is_still_compiling = thread.is_alive()
    finally:
        sys.setswitchinterval(usual)
    thread.join()
    assert is_still_compiling
