"""Chats with Ollama's models. scripts/bench/ollama_prompts.py compares these prompts with Ollama's and the makers'."""

import asyncio
import json
import shutil

import pytest

from muster.common.errors import RequestError
from muster.common.protocol.generation import Chat, Message, Request, Sampling, Text, Tool, ToolCall, Tools
from muster.workers.checkpoints.sources import open_checkpoint
from muster.workers.store.manifest import describe, listed_files
from muster.workers.text.defaults import ModelDefaults
from muster.workers.text.frontend import TextFrontend
from muster.workers.text.tokenizer.loading import load_tokenizer
from tests.support.gguf_files import BYTE_TOKENIZER, add_to_ollama, write_llama

ASKED = Message("user", "Rain?")
TOOLS = Tools((Tool("sky", "Looks", '{"type": "object", "properties": {"at": {"type": "string"}}}'),))
CALL = Message("assistant", "", tool_calls=(ToolCall("abcdefghi", "sky", '{"at": "Oslo"}'),))
EXCHANGE = [Message("system", "Be brief."), ASKED, CALL, Message("tool", "Dry", tool_call_id="abcdefghi")]
GO_CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


@pytest.fixture
def add(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))

    def add(renderer=None, jinja=None, **layers):
        stated = BYTE_TOKENIZER | {"tokenizer.ggml.bos_token_id": 999, "tokenizer.chat_template": jinja}
        file = write_llama(tmp_path / "tiny.gguf", tokenizer={key: value for key, value in stated.items() if value})
        layers = {kind: text.encode() for kind, text in layers.items()} | {"model": file.read_bytes()}
        layers["config"] = json.dumps({"model_format": "gguf", "renderer": renderer}).encode()
        add_to_ollama(tmp_path / "store", "registry.ollama.ai/library/tiny/latest", layers)

    return add


def prepared(prompt, name="tiny", chat_template=None, **sampling):
    checkpoint = open_checkpoint(name)
    tokenizer = load_tokenizer(checkpoint, chat_template)
    frontend = TextFrontend(tokenizer, ModelDefaults(checkpoint.generation_config, checkpoint.config, None), 262, 9999)
    request = asyncio.run(frontend.prepare(Request("id", name, [prompt], Sampling(seed=0, **sampling))))
    assert asyncio.run(frontend.count(prompt)) == request.prompts[0].ids
    return tokenizer.decode(request.prompts[0].ids), request.sampling


@pytest.mark.parametrize(
    ("modelfile", "ending"),
    [
        ({"template": GO_CHATML}, "<|im_start|>user\nRain?<|im_end|>\n<|im_start|>assistant\n"),
        ({"template": "<start_of_turn>model\n"}, "<start_of_turn>user\nRain?<end_of_turn>\n<start_of_turn>model\n"),
        ({"template": "<|start|>assistant"}, "<|start|>user<|message|>Rain?<|end|><|start|>assistant"),
        ({"template": "[SYSTEM_PROMPT]"}, "[INST]Rain?[/INST]"),
        (
            {"template": "<|start_header_id|>assistant<|end_header_id|>\n"},
            "user<|end_header_id|>\n\nRain?<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        ({"renderer": "qwen3.5", "template": "{{ .Prompt }}"}, "Rain?<|im_end|>\n<|im_start|>assistant\n<think>\n"),
        ({"renderer": "qwen3-coder"}, "Rain?<|im_end|>\n<|im_start|>assistant\n"),
        ({"renderer": "lfm2"}, "Rain?<|im_end|>\n<|im_start|>assistant\n"),
        ({"renderer": "gemma4"}, "<|turn>user\nRain?<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"),
    ],
)
def test_a_file_without_a_template_chats_in_the_format_of_its_modelfile(add, modelfile, ending):
    add(**modelfile)
    assert prepared(Chat([ASKED]))[0].endswith(ending)
    assert "chat template" in describe("tiny", None).text_parts
    text, sampling = prepared(Chat(EXCHANGE, TOOLS))
    assert all(part in text for part in ("Be brief.", "Looks", "Oslo", "Dry")) and sampling.markup.calls


@pytest.mark.parametrize(
    ("modelfile", "tool", "exchange"),
    [
        (
            {"renderer": "gemma4"},
            '<|tool>declaration:sky{description:<|"|>Looks<|"|>,parameters:{properties:{at:{type:<|"|>STRING<|"|>}},',
            '<|tool_call>call:sky{at:<|"|>Oslo<|"|>}<tool_call|><|tool_response>response:sky{value:<|"|>Dry<|"|>}',
        ),
        (
            {"template": "<|start|>assistant"},
            "// Looks\ntype sky = (_: {\nat?: string,\n}) => any;",
            '{"at": "Oslo"}<|call|><|start|>functions.sky to=assistant<|channel|>commentary<|message|>"Dry"<|end|>',
        ),
        (
            {"template": "[SYSTEM_PROMPT][TOOL_CALLS][ARGS]"},
            "[/AVAILABLE_TOOLS][INST]Rain?",
            '[TOOL_CALLS]sky[ARGS]{"at": "Oslo"}</s>[TOOL_RESULTS]Dry[/TOOL_RESULTS]',
        ),
        (
            {"template": "[SYSTEM_PROMPT][TOOL_CALLS][CALL_ID][ARGS]"},
            "[/AVAILABLE_TOOLS][INST]Rain?",
            '[TOOL_CALLS]sky[CALL_ID]abcdefghi[ARGS]{"at": "Oslo"}</s>[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]Dry[/',
        ),
        (
            {"template": "[SYSTEM_PROMPT][TOOL_CALLS]"},
            "[/AVAILABLE_TOOLS][INST]Rain?",
            '[TOOL_CALLS][{"name": "sky", "arguments": {"at": "Oslo"}, "id": "abcdefghi"}]</s>'
            '[TOOL_RESULTS]{"content": Dry, "call_id": "abcdefghi"}[/TOOL_RESULTS]',
        ),
        (
            {"renderer": "qwen3.5"},
            "<function=function name>",
            "<parameter=at>\nOslo\n</parameter>\n</function>\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>",
        ),
    ],
)
def test_tools_and_calls_are_in_the_models_own_format(add, modelfile, tool, exchange):
    add(**modelfile)
    text, _ = prepared(Chat(EXCHANGE, TOOLS))
    assert tool in text and exchange in text


@pytest.mark.parametrize("template", ["[SYSTEM_PROMPT]", "[SYSTEM_PROMPT][CALL_ID]"])
def test_mistral_small_is_given_ids_of_nine_characters(add, template):
    add(template=template)
    call = Message("assistant", "", tool_calls=(ToolCall("call_0123456789", "sky", "{}"),))
    text, _ = prepared(Chat([ASKED, call, Message("tool", "Dry", tool_call_id="call_0123456789")], TOOLS))
    assert "[TOOL_RESULTS]" in text and "call_0123456789" not in text


@pytest.mark.parametrize(
    ("modelfile", "listed", "kept"),
    [
        ({"template": GO_CHATML}, ["<|im_end|>", "<|im_start|>"], ["<|im_start|>"]),  # the first is an end token
        ({"template": "<start_of_turn>model\n<end_of_turn>"}, ["<end_of_turn>"], ["<end_of_turn>"]),  # and this is not
        ({"template": "<|end|><|start|>assistant<|message|>"}, ["<|end|>", "<|start|>", "<|message|>", ""], []),
        ({"template": f"{GO_CHATML}<think>"}, ["<think>", "Polly"], ["Polly"]),
        ({"template": GO_CHATML, "jinja": "{{ messages[0].content }}"}, ["<|im_start|>", "Polly"], ["Polly"]),
    ],
)
def test_stops_end_a_turn_and_never_cut_a_replys_own_markup(add, modelfile, listed, kept):
    add(**modelfile, params=json.dumps({"stop": listed}))
    assert list(prepared(Chat([ASKED]))[1].stop) == kept


def test_the_files_template_and_the_flags_come_first(add):
    add(renderer="gemma4", jinja="own: {{ messages[0].content }}")
    assert prepared(Chat([ASKED]))[0] == "own: Rain?"
    add(renderer="gemma4")
    assert prepared(Chat([ASKED]), chat_template="given: {{ messages[0].content }}")[0] == "given: Rain?"


@pytest.mark.parametrize(
    ("modelfile", "named"),
    [({"renderer": "novel", "template": GO_CHATML}, "the renderer 'novel'"), ({"template": "Q: {{ .Prompt }}"}, "Go")],
)
def test_an_unknown_format_is_named_with_its_remedy_and_completions_still_work(add, caplog, modelfile, named):
    add(**modelfile)
    assert prepared(Text("Rain?"))[0] == "Rain?"
    (warning,) = caplog.messages
    assert named in warning and "--tokenizer-path" in warning
    with pytest.raises(RequestError, match="--chat-template"):
        prepared(Chat([ASKED]))


def test_system_and_stops_are_defaults_also_in_a_clusters_copy(add, tmp_path):
    add(template=GO_CHATML, system="Squawk.", params=json.dumps({"stop": ["<|im_end|>", "Polly"]}))
    (copy := tmp_path / "copy").mkdir()
    for name, file in listed_files(open_checkpoint("tiny")).items():
        shutil.copyfile(file.path, copy / name)
    for name in ("tiny", str(copy)):
        text, sampling = prepared(Chat([ASKED]), name)
        assert text.startswith("<|im_start|>system\nSquawk.<|im_end|>") and sampling.stop == ("Polly",)
    text, sampling = prepared(Chat(EXCHANGE[:2]), stop=("Enough",))
    assert "Squawk" not in text and sampling.stop == ("Enough",)
    assert prepared(Text("Rain?"))[0] == "Rain?"
