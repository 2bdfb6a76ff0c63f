"""An attached llama-server, the real one: by token ids, and by text."""

import asyncio
import json

import pytest

from muster.common.errors import SetupError
from muster.common.protocol.generation import Choice, Progress, Request, Sampling, Text
from muster.workers.backends.upstream.worker import UpstreamWorker
from tests.support.cluster import eventually, worker_settings
from tests.support.gguf_files import write_llama
from tests.support.llama_server import running_llama_server

FOXES = "🦊" * 6  # three tokens each
STRICT = (
    "{% for m in messages %}{% if m.content == 'no' %}{{ raise_exception('Not that.') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def server(smol_gguf):
    with running_llama_server(smol_gguf, "-c", 256, "-np", 4, "-kvu", "--jinja", "--chat-template", STRICT) as (_, url):
        yield url


async def attach(cluster, url, **settings):
    return await cluster.add(UpstreamWorker(worker_settings(cluster.url, upstream=url, model_path="", **settings)))


@pytest.fixture
async def by_ids(cluster, server, smol_gguf):
    return await attach(cluster, server, tokenizer_path=str(smol_gguf))


async def test_a_reply_resumes_from_any_token_even_within_a_character(by_ids):
    sampling = Sampling(seed=0, temperature=0, max_tokens=6)
    request = await by_ids.prepare(Request("r", "m", [Text(FOXES)], sampling))

    async def rest(token_ids, characters):
        choice = Choice("r", "m", request.prompts[0], request.sampling, 0, Progress(token_ids, characters))
        deltas = [delta async for delta in by_ids.generate_stream(choice)]
        return "".join(delta.text for delta in deltas), [id for delta in deltas for id in delta.token_ids]

    text, ids = await rest([], 0)
    assert (text, ids) == ("🦊🦊", request.prompts[0].ids[:6])  # llama-server streams only every third of these
    for done in range(1, 6):
        assert await rest(ids[:done], done // 3) == (text[done // 3 :], ids[done:])


async def test_tokens_that_are_no_text_do_not_fail_a_reply(cluster, by_ids):
    """llama-server answers them with a 500, even where a grammar would have thrown them away."""
    request = await by_ids.prepare(Request("r", "m", [Text("🦊")], Sampling(seed=0)))
    stray = {"logit_bias": {request.prompts[0].ids[-1]: 100}, "temperature": 0}  # the last byte of a character
    reply = (await cluster.chat(max_tokens=3, **stray)).json()
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]) == ("\ufffd" * 3, 3)
    reply = (await cluster.chat(max_tokens=9, guided_regex="yes|no", **stray)).json()
    assert reply["choices"][0]["message"]["content"] in ("yes", "no")


async def test_a_reply_ends_at_the_models_end_token_unless_that_is_ignored(cluster, by_ids):
    async def reason(**fields):
        response = await cluster.chat("Hi", temperature=0, max_tokens=30, **fields)
        return response.json()["choices"][0]["finish_reason"]

    assert (await reason(), await reason(ignore_eos=True)) == ("stop", "length")


async def test_our_grammars_and_tool_formats_hold(cluster, by_ids):
    properties = {"animal": {"enum": ["狐狸", "🦊"]}, "legs": {"type": "integer", "minimum": 70, "maximum": 79}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    (choice,) = (await cluster.chat(response_format=wanted, max_tokens=60, seed=1)).json()["choices"]
    reply = json.loads(choice["message"]["content"])
    assert choice["finish_reason"] == "stop" and reply["animal"] in ("狐狸", "🦊") and 70 <= reply["legs"] <= 79

    tool = {"type": "function", "function": {"name": "count"}}
    (choice,) = (await cluster.chat(tools=[tool], tool_choice=tool, max_tokens=40, temperature=0)).json()["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "count", "arguments": "{}"}


async def test_stop_strings_logprobs_and_usage(cluster, by_ids):
    for _ in range(2):
        fields = {"prompt": "1, 2, 3, 4,", "stop": "7", "logprobs": 2, "temperature": 0, "max_tokens": 20}
        reply = (await cluster.complete(**fields)).json()
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" 5, 6, ", "stop")
    assert choice["logprobs"]["tokens"][:3] == [" ", "5", ","] and len(choice["logprobs"]["top_logprobs"][0]) == 2
    assert reply["usage"]["prompt_tokens"] == 11


async def test_replies_that_overflow_the_shared_cache_are_recomputed(cluster, by_ids):
    asked = [cluster.complete(prompt=f"{n} " + "word " * 70, max_tokens=20, ignore_eos=True) for n in range(3)]
    assert [reply.json()["usage"]["completion_tokens"] for reply in await asyncio.gather(*asked)] == [20] * 3


async def test_another_models_tokenizer_is_refused(cluster, server, tmp_path):
    write_llama(tmp_path / "other.gguf")
    with pytest.raises(SetupError, match="another tokenizer"):
        await attach(cluster, server, tokenizer_path=str(tmp_path / "other.gguf"))


async def test_a_templates_refusal_is_the_callers_fault(cluster, server):
    await attach(cluster, server)
    for _ in range(4):
        assert (response := await cluster.chat("no")).status_code == 400
    assert "Not that." in response.text
    assert (await cluster.chat(max_tokens=1)).status_code == 200


async def test_without_a_tokenizer_a_reply_goes_on_as_text_when_the_server_is_killed(cluster, smol_gguf, server):
    body = {"model": "m", "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 40, "stream": True}
    with running_llama_server(smol_gguf) as (process, url):
        first, chunks = await attach(cluster, url), []
        async with cluster.http.stream("POST", "/v1/completions", json=body) as response:
            async for line in response.aiter_lines():
                chunks += [json.loads(line[6:])] if line.startswith("data: {") else []
                if len(chunks) == 3 and process.poll() is None:
                    process.kill()
                    process.wait()
                    await eventually(lambda: first.status().state == "lost")
                    await attach(cluster, server)
    text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    assert text.startswith("".join(f" {number}," for number in range(5, 15))) and chunks[-1]["muster"]["moves"] == 1
