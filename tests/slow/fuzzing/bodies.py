"""Mutates requests as `serve` and `batch` receive them."""

import json
from functools import cache

from fuzzing.mutations import mutated_bytes, mutated_json, several
from fuzzing.seeds import model_path, raw_model
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.serving.batch import Worker, WorkerOptions
from jmodels_cli.serving.batch_files import Line
from jmodels_cli.serving.job import Service
from jmodels_cli.serving.protocol import (
    ApiError,
    Cancellation,
    encode_json,
)
from jmodels_cli.serving.routes import parse_body, prepare

SETTINGS = LoadOptions(threads=1, ctx_size=3000, date="2025-01-01")
SIGNS = "", "<function=", "<|tool_call>", "List of tools: "  # Each gives another form of call.
TEMPLATE = (
    "{% if tools %}SIGN{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}"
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
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "hi"}]},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
]
SHARED = [
    {"temperature": 1.0, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repeat_penalty": 1.1},
    {"n": 2, "stop": ["e"], "ignore_eos": True, "frequency_penalty": 1, "logit_bias": {"5": 2}},
    {"stream": True, "stream_options": {"include_usage": True}},
    {},
]
CHATS = [
    {"logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"enable_thinking": True}},
    {"tools": [{"type": "function", "function": FUNCTION}], "reasoning_effort": "low"},
    {"tools": [{"type": "function", "function": FUNCTION | {"strict": True}}]},
    {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
    {
        "messages": [*MESSAGES, {"role": "assistant", "content": "a"}],
        "continue_final_message": True,
    },
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]
COMPLETIONS = [
    {"prompt": "añ<s>", "echo": True, "logprobs": 1, "parse_special": True},
    {"prompt": [[1, 2], [3]]},
    {"prompt": "a", "suffix": "b"},
]
RESPONSE = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": "2"},
    ],
    "tools": [
        {"type": "function", **FUNCTION},
        {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]},
    ],
    "max_output_tokens": 30,
}
MESSAGE = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": "hi"},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "max_tokens": 30,
}
OLLAMA = {
    "options": {"num_predict": 4, "num_ctx": 900, "seed": 1, "stop": ["e"], "temperature": 1},
    "keep_alive": "1m",
    "think": "low",
}
OLLAMA_MESSAGES = [
    {"role": "user", "content": "hi", "images": ["AAAA"]},
    {"role": "assistant", "thinking": "hm", "tool_calls": [{"function": {"name": "f"}}]},
    {"role": "tool", "content": "2", "tool_name": "f"},
]
OTHERS = [
    ("/api/chat", OLLAMA | {"messages": OLLAMA_MESSAGES, "tools": [{"function": FUNCTION}]}),
    ("/api/chat", OLLAMA | {"messages": OLLAMA_MESSAGES, "format": SCHEMA, "stream": False}),
    ("/api/generate", OLLAMA | {"prompt": "a", "system": "b", "context": [1], "logprobs": True}),
    ("/v1/responses", RESPONSE | {"tool_choice": "required", "stream": True}),
    ("/v1/responses", RESPONSE | {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
    (
        "/v1/messages",
        MESSAGE | {"thinking": {"type": "enabled", "budget_tokens": 2}, "stream": True},
    ),
    (
        "/v1/messages",
        MESSAGE | {"tool_choice": {"type": "tool", "name": "f"}, "stop_sequences": ["e"]},
    ),
    ("/v1/messages/count_tokens", MESSAGE),
    ("/tokenize", {"content": "a<s>é", "with_pieces": True, "add_special": True}),
    ("/detokenize", {"tokens": [1, 200, 5]}),
]


def requests(random, folder):
    route, body = "/v1/chat/completions", {"messages": MESSAGES} | random.choice(CHATS)
    if random.random() < 0.25:
        route, body = "/v1/completions", random.choice(COMPLETIONS)
    body = body | {"max_tokens": 4, "seed": 1} | random.choice(SHARED)
    if random.random() < 0.4:
        route, body = random.choice(OTHERS)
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

    service, worker = _models(random.choice(SIGNS))
    if is_batch:
        row = json.loads(worker.answer(Line(1, data), Cancellation()))
        assert "server_error" not in json.dumps(row, allow_nan=False)
        return
    try:
        job = prepare(
            service, route, parse_body(service.model.context.size, route, data), Cancellation()
        )
        with job.reporting(500):
            for item in job.events() if job.is_streamed else [job.response()]:
                json.dumps(json.loads(encode_json(item)), allow_nan=False)
    except ApiError as error:
        assert error.status == 400, error
        raise


@cache
def _models(sign):
    model = raw_model("qwen2")
    model.keys["tokenizer.chat_template"] = TEMPLATE.replace("SIGN", sign)
    path = model.write(model_path("qwen2").with_name(f"with-tools-{SIGNS.index(sign)}"))
    service = Service(LoadedModel.load(path, SETTINGS), "name")
    return service, Worker(WorkerOptions(str(path), "name", 1, SETTINGS))
