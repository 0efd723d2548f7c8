"""Half an emoji in a request, ids from another tokenizer, and `cache_prompt`."""

import json
from contextlib import closing

import pytest

from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.serving import job
from jmodels_cli.serving.protocol import ApiError, Cancellation, parse_json
from jmodels_cli.serving.routes import prepare
from random_model import CHAT_TEMPLATE
from scripted import model_with
from serving import serving

BERT = "bert-Q8_0.gguf"
# The template shows all that it is given, so that any difference changes the prompt.
TEMPLATE = "{# <tool_call> tool_calls #}{{ tools | tojson }}{{ messages | tojson }}{{ extra }}"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    path = model_with(tmp_path_factory.mktemp("text") / "m", TEMPLATE + CHAT_TEMPLATE)
    with serving(path, tiny("bert"), tiny("bert-reranker"), "-c", 4000) as server:
        yield server


def requests_with(text):
    """Returns a request for each route, with the text in every place that takes any."""
    schema = {"type": "object", "properties": {text: {"const": text}}, "required": [text]}
    schema["additionalProperties"] = False
    function = {"name": "f", "description": text, "parameters": schema}
    arguments = json.dumps({text: [text]})
    user = {"role": "user", "content": text}
    shared = {"model": "m", "temperature": 0, "chat_template_kwargs": {"extra": text}}
    call = {"id": text, "type": "function", "function": {"name": "f", "arguments": arguments}}
    use = {"type": "tool_use", "id": text, "name": "f", "input": {text: text}}
    result = {"type": "tool_result", "tool_use_id": text, "content": text}
    return {
        "/v1/chat/completions": {
            **shared,
            "messages": [
                user,
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": text, "content": text},
            ],
            "tools": [{"type": "function", "function": function}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
            "stop": f"{text}!",
            "max_tokens": 40,
            "logprobs": True,
        },
        "/v1/responses": {
            **shared,
            "instructions": text,
            "input": [
                user,
                {"type": "function_call", "call_id": text, "name": "f", "arguments": arguments},
                {"type": "function_call_output", "call_id": text, "output": text},
            ],
            "tools": [{"type": "function", **function}],
            "max_output_tokens": 8,
        },
        "/v1/messages": {
            **shared,
            "system": text,
            "messages": [
                user,
                {"role": "assistant", "content": [use]},
                {"role": "user", "content": [result]},
            ],
            "tools": [{"name": "f", "input_schema": schema}],
            "stop_sequences": [text],
            "max_tokens": 8,
        },
        "/v1/completions": {"model": "m", "prompt": [text], "echo": True, "temperature": 0},
        "/tokenize": {"model": "m", "content": text},
        "/v1/embeddings": {"model": BERT, "input": [text]},
        "/v1/rerank": {"query": text, "documents": [text], "return_documents": True},
    }


def lasting(value):
    """Leaves out what differs between two answers to one request."""
    if isinstance(value, dict):
        passing = "id", "created", "created_at", "usage"
        return {key: lasting(item) for key, item in value.items() if key not in passing}
    return list(map(lasting, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("route", requests_with(""))
def test_half_an_emoji_is_a_replacement_character(server, route):
    status, cut = server.ask(route, requests_with("\ude00cut \ud83d")[route])
    assert status == 200, cut
    assert lasting(cut) == lasting(server.ask(route, requests_with("\ufffdcut \ufffd")[route])[1])


def test_a_whole_emoji_and_an_escaped_backslash_stay():
    assert parse_json(rb'["\ud83d\ude00", "\\ud83d", "\uD83D"]') == ["😀", "\\ud83d", "\ufffd"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_may_have_a_byte_order_mark(server, encoding):
    body = {"model": "m", "content": "é😀"}
    saved = json.dumps(body, ensure_ascii=False).encode(encoding)
    assert server.ask("/tokenize", saved) == server.ask("/tokenize", body)


def test_ids_are_embedded_only_within_the_models_own_frame(server):
    def embedded(given):
        return server.ask("/v1/embeddings", {"model": BERT, "input": given})

    request = {"model": BERT, "content": "the rain", "add_special": True}
    ids = server.ask("/tokenize", request)[1]["tokens"]
    for framed in ids, [ids]:
        status, answer = embedded(framed)
        assert status == 200, answer
        assert answer["data"] == embedded("the rain")[1]["data"]
    bare = ids[1:-1]
    for given in bare, [bare], [ids[1:]], [ids[:-1]], [ids, bare], [[]], [bare * 999], [[90000]]:
        status, answer = embedded(given)
        assert status == 400 and "check_embedding_ctx_length" in answer["error"]["message"]


def test_a_model_without_a_frame_embeds_no_ids(tmp_path):
    keys = {"tokenizer.ggml.add_bos_token": False, "llama.pooling_type": 3}
    with serving(model_with(tmp_path / "m", keys=keys)) as server:
        assert server.ask("/v1/embeddings", {"input": "a"})[0] == 200
        status, answer = server.ask("/v1/embeddings", {"input": [[70, 80]]})
    assert status == 400 and "check_embedding_ctx_length" in answer["error"]["message"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}]}),
        ("/v1/responses", {"input": "a"}),
        ("/v1/completions", {"prompt": "a"}),
    ],
)
def test_cache_prompt_reaches_the_generation(tiny, monkeypatch, route, body):
    given = []
    monkeypatch.setattr(job, "Generation", lambda model, prompt, options: given.append(options))
    with closing(LoadedModel.load(tiny(), LoadOptions(threads=1))) as model:
        service = job.Service(model, "m")
        for value in False, True, None:
            prepare(service, route, body | {"cache_prompt": value}, Cancellation())
        with pytest.raises(ApiError, match="cache_prompt"):
            prepare(service, route, body | {"cache_prompt": "no"}, Cancellation())
    assert [options["prompt_cache"] for options in given] == [False, True, True]
