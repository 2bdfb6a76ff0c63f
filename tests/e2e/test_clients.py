"""The official SDKs of all three vendors against one real cluster, with SmolLM2-135M-Instruct."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import jsonschema
import ollama
import openai
import pydantic
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.models import SMOL, reference_model
from tests.support.processes import Machine
from tests.support.schemas import VARIED, WEATHER

KEY = "a-key-for-the-tests"
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
ASKING = [{"role": "user", "content": "What is the weather in Oslo?"}]
FUNCTION = {"name": "get_weather", "description": "The weather in a city", "parameters": WEATHER}
RESULT = "It is 17 degrees and foggy in Oslo."


class Town(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    size: Literal["small", "large"]


@pytest.fixture(scope="module")
def machine(tmp_path_factory, smol_folder):
    with contextlib.closing(Machine(tmp_path_factory.mktemp("clients"))) as machine:
        up = machine.start("muster", "up", SMOL, "--model_names", "m", "--api-keys", KEY).until_output("Muster is up")
        machine.http.headers["authorization"] = f"Bearer {KEY}"
        yield machine
        assert "Traceback" not in up.output and "Oslo" not in up.output


@pytest.fixture(scope="module")
def sdk(machine):
    return machine.sdk(KEY)


@pytest.fixture(scope="module")
def claude(machine):
    return anthropic.Anthropic(base_url=machine.url, api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def llama(machine):
    return ollama.Client(machine.url, headers={"authorization": f"Bearer {KEY}"})


@pytest.fixture(scope="module")
def tokenizer(smol_folder):
    return AutoTokenizer.from_pretrained(smol_folder)


def test_every_dialect_gives_the_same_reply_whole_or_streamed(sdk, claude, llama):
    expected = sdk.chat.completions.create(model="m", messages=CAPITAL, temperature=0, max_tokens=60)
    text, tokens = expected.choices[0].message.content, expected.usage.prompt_tokens
    assert "Paris" in text and expected.choices[0].finish_reason == "stop"

    asked = {"model": "m", "input": CAPITAL, "temperature": 0}
    with sdk.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_text == sdk.responses.create(**asked).output_text == text

    asked = {"model": "m", "messages": CAPITAL, "max_tokens": 60, "extra_body": {"temperature": 0}}
    with claude.messages.stream(**asked) as stream:
        assert stream.get_final_text() == claude.messages.create(**asked).content[0].text == text
    stopped = claude.messages.create(**asked, stop_sequences=["Paris"])
    assert (stopped.content[0].text, stopped.stop_sequence) == (text.partition("Paris")[0], "Paris")
    assert claude.messages.count_tokens(model="m", messages=CAPITAL).input_tokens == tokens

    cold = {"temperature": 0}
    assert (
        "".join(chunk.message.content for chunk in llama.chat("m:latest", CAPITAL, stream=True, options=cold)) == text
    )
    assert llama.generate("m", CAPITAL[0]["content"], options=cold).response == text


def test_a_tool_exchange_through_chat_completions(sdk):
    asked = {"model": "m", "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}], "temperature": 0}
    named = {"type": "function", "function": {"name": "get_weather"}}
    whole = sdk.chat.completions.create(**asked, messages=ASKING, tool_choice=named).choices[0]
    with sdk.chat.completions.stream(**asked, messages=ASKING, tool_choice=named) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert len(pieces) > 1 and streamed.function.arguments == call.function.arguments
    assert json.loads(call.function.arguments)["city"] == "Oslo"
    messages = [*ASKING, whole.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert (
        "17"
        in sdk.chat.completions.create(**asked, messages=messages, tool_choice="none", max_tokens=60)
        .choices[0]
        .message.content
    )


def test_a_tool_exchange_through_responses(sdk):
    asked = {"model": "m", "tools": [{"type": "function", **FUNCTION}], "temperature": 0, "parallel_tool_calls": False}
    with sdk.responses.stream(**asked, input=ASKING, tool_choice="required") as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments)["city"] == "Oslo"
    items = [*ASKING, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    assert "17" in sdk.responses.create(**asked, input=items, tool_choice="none", max_output_tokens=60).output_text


def test_a_tool_exchange_through_messages(claude):
    tool = {"name": "get_weather", "description": FUNCTION["description"], "input_schema": WEATHER}
    asked = {"model": "m", "tools": [tool], "max_tokens": 60, "extra_body": {"temperature": 0}}
    with claude.messages.stream(
        **asked, messages=ASKING, tool_choice={"type": "tool", "name": "get_weather"}
    ) as stream:
        message = stream.get_final_message()
    (call,) = message.content
    assert (message.stop_reason, call.input["city"]) == ("tool_use", "Oslo")
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    messages = [*ASKING, {"role": "assistant", "content": message.content}, result]
    assert "17" in claude.messages.create(**asked, messages=messages, tool_choice={"type": "none"}).content[0].text


def test_a_tool_exchange_through_ollama(llama):
    """It cannot require a call, so an earlier one shows this small model the way."""
    tools, cold = [{"type": "function", "function": FUNCTION}], {"temperature": 0, "num_predict": 80}
    messages = []
    for city in ("Rome", "Lima"):
        call = {"function": {"name": "get_weather", "arguments": {"city": city, "unit": "C"}}}
        messages += [
            {"role": "user", "content": f"What is the weather in {city}?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_name": "get_weather", "content": f"It is 30 degrees and sunny in {city}."},
            {"role": "assistant", "content": f"It is 30 degrees and sunny in {city}."},
        ]
    chunks = list(llama.chat("m", [*messages, *ASKING], tools=tools, options=cold, stream=True))
    (reply,) = [chunk.message for chunk in chunks if chunk.message.tool_calls]
    assert reply.tool_calls[0].function.arguments["city"] == "Oslo"
    messages += [*ASKING, reply, {"role": "tool", "tool_name": "get_weather", "content": RESULT}]
    assert "17" in llama.chat("m", messages, tools=tools, options=cold).message.content


def test_each_sdk_parses_a_reply_into_its_class(sdk, claude, llama):
    asked = [{"role": "user", "content": "Describe a town."}]
    assert isinstance(
        sdk.chat.completions.parse(model="m", messages=asked, response_format=Town).choices[0].message.parsed, Town
    )
    assert isinstance(sdk.responses.parse(model="m", input=asked, text_format=Town).output_parsed, Town)
    Town.model_validate_json(llama.chat("m", asked, format=Town.model_json_schema()).message.content)
    wanted = {"format": {"type": "json_schema", "schema": Town.model_json_schema()}}
    Town.model_validate_json(
        claude.messages.create(model="m", messages=asked, max_tokens=99, output_config=wanted).content[0].text
    )


def test_sampled_replies_over_varied_schemas_end_and_validate(sdk):
    def sample(numbered):
        seed, schema = numbered
        messages = [{"role": "user", "content": "Make up an example, in JSON."}]
        wanted = {"type": "json_schema", "json_schema": {"name": "example", "schema": schema}}
        reply = sdk.chat.completions.create(
            model="m", messages=messages, response_format=wanted, n=10, seed=seed, temperature=1, max_tokens=200
        )
        return [(choice.message.content, schema) for choice in reply.choices if choice.finish_reason == "stop"]

    with ThreadPoolExecutor(3) as pool:
        ended = [pair for pairs in pool.map(sample, enumerate(VARIED)) for pair in pairs]
    print(f"{len(ended)} of {10 * len(VARIED)} were ended by the grammar")
    assert len(VARIED) == 20 and len(ended) >= 190
    for text, schema in ended:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_schema_is_a_400_under_the_callers_name_for_it(sdk, llama, stream):
    with pytest.raises(openai.BadRequestError, match=r"`guided_json` is not valid.*Invalid type: strng"):
        sdk.completions.create(model="m", prompt="p", stream=stream, extra_body={"guided_json": '{"type": "strng"}'})
    with pytest.raises(ollama.ResponseError, match=r"`format` is not valid.*400"):
        list(llama.chat("m", CAPITAL, format={"type": "strng"}, stream=stream))


def test_a_format_cannot_continue_a_message(llama):
    with pytest.raises(ollama.ResponseError, match="cannot be continued"):
        llama.chat("m", [*CAPITAL, {"role": "assistant", "content": "{"}], format="json")


def test_top_logprobs_of_prompts_and_replies_match_transformers(sdk, tokenizer, smol_folder):
    prompts = [tokenizer.encode(text) for text in ("The keeper lit the lamp, and", "def add(a, b):\n" * 90)]
    by_id = {"return_tokens_as_token_ids": True}
    reply = sdk.completions.create(
        model="m", prompt=prompts, echo=True, logprobs=5, max_tokens=8, seed=1, extra_body=by_id
    )
    model, worst = reference_model(smol_folder), 0
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        ids = [int(token.removeprefix("token_id:")) for token in choice.logprobs.tokens]
        with torch.no_grad():
            expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        assert ids[: len(prompt)] == prompt != ids
        for row, top in zip(expected, choice.logprobs.top_logprobs[1:], strict=True):
            ours = torch.tensor(list(top.values()))
            theirs = row[[int(token.removeprefix("token_id:")) for token in top]]
            worst = max(worst, (ours - theirs).abs().max(), (ours[:5] - row.topk(5).values).abs().max())
    print(f"The largest difference is {worst:.1e}")
    assert worst < 1e-3


def test_best_of_keeps_the_likeliest(sdk):
    asked = {"model": "m", "prompt": ["Once upon", "The sea"], "max_tokens": 6, "seed": 4, "temperature": 1}
    every = sdk.completions.create(**asked, n=4, logprobs=0)
    ranked = sorted(
        every.choices, key=lambda each: (each.index // 4, -torch.tensor(each.logprobs.token_logprobs).mean())
    )
    best = sdk.completions.create(**asked, n=2, best_of=4)
    assert [(each.index, each.text, each.logprobs) for each in best.choices] == [
        (index, ranked[place].text, None) for index, place in enumerate((0, 1, 4, 5))
    ]
    assert best.usage.completion_tokens == every.usage.completion_tokens


@pytest.mark.parametrize(
    "fields", [{"use_beam_search": True}, {"suffix": "end"}, {"best_of": 2, "stream": True}, {"best_of": 2, "n": 3}]
)
def test_what_a_completion_cannot_have_is_refused_by_name(machine, fields):
    response = machine.http.post("/v1/completions", json={"model": "m", "prompt": "p"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))


def test_tokenize_and_detokenize(machine, claude, tokenizer):
    text = "<|im_start|>naïve 🦩 ,"
    answer = machine.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    ids = tokenizer.encode(text)
    assert answer == {"count": len(ids), "max_model_len": 8192, "tokens": ids, "token_strs": tokenizer.tokenize(text)}
    assert machine.http.post("/detokenize", json={"model": "m", "tokens": ids}).json()["prompt"] == text
    assert machine.http.post("/detokenize", json={"tokens": [10**6]}).json()["error"]["param"] == "tokens"
    for opens in (True, False):
        chat = machine.http.post("/tokenize", json={"messages": CAPITAL, "add_generation_prompt": opens}).json()
        assert chat["tokens"] == tokenizer.apply_chat_template(CAPITAL, add_generation_prompt=opens, return_dict=False)
    long = [{"role": "user", "content": " cat" * 9000}]
    tokens = claude.messages.count_tokens(model="m", messages=long).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {tokens} tokens > 8191 maximum"):
        claude.messages.create(model="m", messages=long, max_tokens=1)
