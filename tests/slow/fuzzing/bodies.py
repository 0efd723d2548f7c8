"""Mutates requests as `serve` and `batch` receive them."""

import json
from functools import cache

from fuzzing.mutations import mutated_bytes, mutated_json, several
from fuzzing.seeds import model_path, raw_model
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.serving.batch import Worker, WorkerOptions
from jmodels_cli.serving.batch_files import Line
from jmodels_cli.serving.openai_api import parse_body, prepare
from jmodels_cli.serving.protocol import (
    ApiError,
    Cancellation,
    as_api_errors,
    encode_json,
)

SETTINGS = {"threads": 1, "ctx_size": 200, "date": "2025-01-01"}
TEMPLATE = (
    "{% if tools %}<tool_call>{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}"
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}{% if enable_thinking %}<think>{% endif %}{# </think> #}"
)
SCHEMA = {
    "type": "object",
    "$defs": {"node": {"anyOf": [{"$ref": "#/$defs/node"}, {"enum": [1, "a", None]}]}},
    "properties": {
        "a": {"type": "array", "minItems": 1, "maxItems": 3, "items": {"$ref": "#/$defs/node"}},
        "b": {"type": "string", "minLength": 1, "maxLength": 4, "pattern": "^(a|b){1,3}$"},
        "c": {"type": "number", "minimum": -1.5, "maximum": 9, "multipleOf": 2},
    },
    "required": ["a", "b", "c"],
    "additionalProperties": False,
}
CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "hi"}]},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
]
SHARED = [
    {"temperature": 1.0, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repeat_penalty": 1.1},
    {"n": 2, "stop": ["e"], "ignore_eos": True, "frequency_penalty": 0},
    {"stream": True, "stream_options": {"include_usage": True}},
    {},
]
CHATS = [
    {"logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"enable_thinking": True}},
    {"tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}]},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]
COMPLETIONS = [{"prompt": "a", "echo": True, "logprobs": 1}, {"prompt": [[1, 2], [3]]}]


def requests(random, folder):
    route, body = "/v1/chat/completions", {"messages": MESSAGES} | random.choice(CHATS)
    if random.random() < 0.25:
        route, body = "/v1/completions", random.choice(COMPLETIONS)
    body = body | {"max_tokens": 4, "seed": 1} | random.choice(SHARED)
    is_batch, as_bytes = random.random() < 0.2, random.random() < 0.1
    if "response_format" in body and random.random() < 0.7:
        wanted = {"schema": mutated_json(random, mutated_json(random, SCHEMA))}
        body |= {
            "response_format": {"type": "json_schema", "json_schema": wanted},
            "max_tokens": 30,
        }
        changes = ()
    else:
        changes = () if as_bytes else several(random)
    value = {"custom_id": "a", "method": "POST", "url": route, "body": body} if is_batch else body
    for _ in changes:
        value = mutated_json(random, value)
    data = (
        mutated_bytes(random, json.dumps(value).encode())
        if as_bytes
        else json.dumps(value).encode()
    )

    model, worker = _models()
    if is_batch:
        row = json.loads(worker.answer(Line(1, data), Cancellation()))
        assert "server_error" not in json.dumps(row, allow_nan=False)
        return
    try:
        job = prepare(model, "name", route, parse_body(model, route, data), Cancellation())
        with as_api_errors(500):
            for item in job.chunks() if job.is_streamed else [job.response()]:
                json.dumps(json.loads(encode_json(item)), allow_nan=False)
    except ApiError as error:
        assert error.status == 400, error
        raise


@cache
def _models():
    model = raw_model("qwen2")
    model.keys["tokenizer.chat_template"] = TEMPLATE
    path = model.write(model_path("qwen2").with_name("with-tools"))
    return LoadedModel.load(path, **SETTINGS), Worker(WorkerOptions(str(path), "name", 1, SETTINGS))
