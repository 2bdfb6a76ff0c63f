"""What a worker settles in a request, and what another worker makes of that."""

import logging

import msgspec
import pytest
from msgspec.structs import replace

from muster.common.errors import RequestError
from muster.common.protocol.features import needs_to_resume
from muster.common.protocol.generation import (
    Chat,
    Choice,
    Image,
    JsonFormat,
    Message,
    OutputFormat,
    Progress,
    Request,
    Sampling,
    Text,
    Tokens,
    ToolCall,
)
from muster.workers.images import open_images
from muster.workers.text.defaults import ModelDefaults
from muster.workers.text.frontend import TextFrontend
from tests.support.images import drawn
from tests.support.replies import TOOLS, Reply, gathered
from tests.support.templates import END, FAMILIES, frontend_of

HELLO = [Message("user", "Hello")]
REQUIRED = replace(TOOLS, choice="required")


def request_of(chat, **options):
    return Request("id", "m", [chat], Sampling(seed=0, **options))


@pytest.mark.parametrize(
    ("family", "chat", "options", "syntax"),
    [
        ("generic", Chat(HELLO, REQUIRED), {}, "tagged"),
        ("hermes", Chat(HELLO, TOOLS), {"json_format": JsonFormat()}, "tagged"),
        ("qwen_xml", Chat(HELLO, TOOLS), {}, "tagged"),
        ("llama", Chat(HELLO, REQUIRED), {}, "llama"),
        ("mistral_args", Chat(HELLO, TOOLS), {}, "mistral_args"),
        ("qwen_xml", Chat(HELLO, REQUIRED), {}, None),
        ("glm", Chat(HELLO, TOOLS), {}, None),
        ("harmony", Chat(HELLO), {}, None),
        ("hermes", Chat(HELLO, reasoning_budget=5), {}, None),
        ("generic", Chat(HELLO), {"json_format": JsonFormat('{"propertyNames": {"type": "string"}}')}, None),
    ],
)
async def test_a_reply_moves_to_an_older_worker_only_if_that_would_go_on_alike(tiny, family, chat, options, syntax):
    frontend = frontend_of(tiny(family))
    resolved = await frontend.prepare(request_of(chat, **options))
    assert needs_to_resume(resolved) == (set() if syntax else {"reply_formats"}) <= frontend.features
    assert syntax is None or resolved.sampling.markup.syntax == syntax
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(resolved), type=Request)
    assert await frontend_of(tiny("generic")).prepare(sent) == resolved  # whatever its own template is


async def test_an_older_workers_reply_goes_on_in_the_format_that_it_named(tiny):
    processor, call = tiny("qwen_xml"), '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
    frontend, sampling = frontend_of(processor), Sampling(seed=0, markup=OutputFormat(REQUIRED, syntax="tagged"))
    resolved = await frontend.prepare(Request("id", "m", [Tokens([1])], sampling))
    ids = processor.encode(Text(call), 99)
    pipeline, constraint = await frontend.begin(
        Choice("id", "m", Tokens([1]), resolved.sampling, 0, Progress(ids[:20])), [1]
    )
    assert [constraint.advance(id) for id in ids[20:]].count(True) == 0 and constraint.failure is None
    assert gathered([pipeline.push(ids[20:], "stop")]) == Reply("", [("g", "{}")])


def test_text_that_an_older_worker_sent_sooner_is_not_sent_again(tiny):
    processor, sampling = tiny("llama"), Sampling(seed=0, markup=OutputFormat(TOOLS, syntax="llama"))
    ids = processor.encode(Text("So it is"), 99)
    pipeline = processor.pipeline(Choice("id", "m", Tokens([1]), sampling, 0, Progress(ids[:3], 3)), [1])
    assert pipeline.push(ids[3:], "stop").text == "it is"


def test_a_call_that_an_older_worker_held_back_is_sent_whole(tiny):
    processor, sampling = tiny("own"), Sampling(seed=0, markup=OutputFormat(TOOLS, has_own_parser=True))
    ids = processor.encode(Text('<use f>{"count": 1}</use>'), 99)
    pipeline = processor.pipeline(Choice("id", "m", Tokens([1]), sampling, 0, Progress(ids[:12])), [1])
    assert gathered([pipeline.push(ids[12:], "stop")]) == Reply("", [("f", '{"count": 1}')])


async def test_the_log_says_once_that_the_generic_tool_prompt_is_used(tiny, caplog):
    generic = frontend_of(tiny("generic"))
    with caplog.at_level(logging.INFO, "muster"):
        for frontend in (frontend_of(tiny("smollm3")), generic, generic):
            await frontend.prepare(request_of(Chat(HELLO, TOOLS)))
    assert caplog.text.count("generic") == 1


async def test_a_damaged_image_becomes_a_note_unless_it_is_the_question(tiny):
    async def ids_with_images(chat):
        return [1] * len(open_images(chat.images))

    frontend = TextFrontend(tiny("generic").tokenizer, ModelDefaults({}, {}, END), 300, 9999, ids_with_images)
    damaged, sound = Message("user", "See", images=(Image(b"?", 3),)), Message("user", "", images=(Image(drawn(), 0),))
    (chat,) = (await frontend.prepare(request_of(Chat([damaged, sound])))).prompts
    assert chat.messages[0].content.startswith("See\n[An image was left out") and chat.images == list(sound.images)
    with pytest.raises(RequestError, match="damaged"):
        await frontend.prepare(request_of(Chat([sound, damaged])))


@pytest.mark.parametrize("family", FAMILIES)
async def test_in_a_tool_loop_the_prompt_marks_where_the_users_last_message_ends(tiny, family):
    tokenizer = tiny(family).tokenizer
    frontend = TextFrontend(tokenizer, ModelDefaults({}, {}, END), 300, 9999, finds_turn_start=True)
    asked = [*HELLO, Message("assistant", "Hi"), Message("user", "What now?")]
    call = Message("assistant", "", tool_calls=(ToolCall("call00001", "look", "{}"),))
    loop = [call, Message("tool", "It rains.", tool_call_id="call00001")] * 2
    (first,) = (await frontend.prepare(request_of(Chat(asked, TOOLS)))).prompts
    (later,) = (await frontend.prepare(request_of(Chat(asked + loop, TOOLS)))).prompts
    before = tokenizer.token_bytes.spell_out(later.ids[: later.turn_start])
    assert first.turn_start == 0
    assert "What now?" in before and "It rains." not in before
