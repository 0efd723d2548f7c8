"""Requests to every route, and the lines of a batch."""

import json
from dataclasses import replace

from fuzzing import bodies
from fuzzing.seeds import raw_model
from guided_targets import JsonTarget, assert_is_json
from jmodels_cli import Model
from jmodels_cli.serving.batch_files import Line
from jmodels_cli.serving.protocol import ApiError, Cancellation, encode_json
from jmodels_cli.serving.routes import ROUTES, parse_body, prepare
from scripted import saying
from tiny_encoders import write_encoder

CHAT = "/v1/chat/completions"
CTX_SIZE = 3000
ENCODERS = {"/v1/embeddings": "bert", "/v1/rerank": "bert-reranker"}
LENGTHS = "max_tokens", "max_completion_tokens", "max_output_tokens"
USER = {"role": "user", "content": "hi"}
TOOLS = [{"type": "function", "function": bodies.FUNCTION}]
CONVERSATION = [
    {"role": "system", "content": "a"},
    {"role": "developer", "content": "b"},
    USER,
    USER,
    {"role": "assistant", "reasoning": "hm", "tool_calls": [bodies.CALL, bodies.CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
    {"role": "system", "content": "c"},
]
PROPERTIES = [
    {"type": "array", "prefixItems": [{"const": 1}], "items": {"type": ["integer", "null"]}},
    {"allOf": [{"properties": {"a": {"format": "date"}}}, {"properties": {"a": {"minLength": 1}}}]},
    {"oneOf": [{"properties": {"k": {"const": "a"}}}], "discriminator": {"propertyName": "k"}},
    {"type": "object", "propertyNames": {"enum": ["a"]}, "additionalProperties": {"maxItems": 2}},
    {"anyOf": [{"type": "number", "exclusiveMinimum": 0}, {"type": "string", "format": "uuid4"}]},
    {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|\d{0,3}\.\d{0,2}0*$)"},
]
RARE_IN_RESPONSES = {
    "include": ["reasoning.encrypted_content"],
    "tools": [
        {"type": "custom", "name": "c", "format": {"type": "grammar", "definition": "a"}},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "custom", "name": "c"}],
    },
}
RARE_IN_MESSAGES = {
    "messages": [USER, {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}]}],
    "tools": [{"name": "f", "input_schema": {}, "input_examples": [{"a": 1}]}],
    "output_config": {"format": {"type": "json_schema", "schema": {"type": "integer"}}},
}
# Each of these gives another form of call. The first model has the reply below.
SIGNS = ["<tool_call>", *bodies.SIGNS, "<|start_header_id|>ipython", "[ARGS]"]
SIGNS += ["<|channel|>commentary <|channel|>analysis<|message|>"]
REPLY = "<think>a</think>", "b", '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
# The last templates drop system messages, and refuse two messages of one role.
FUSSY = (
    "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}"
    "{% for m in messages if m.role == 'user' %}{% if loop.index > 1 and m == messages[1] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
)


class Requests(JsonTarget):
    """A form of call, and a route with its body, which is checked, rendered and tokenized as the
    server does it. Any refusal is a 400. A few requests for short answers get them."""

    most_bytes = 2500

    def __init__(self, *arguments):
        super().__init__(*arguments)
        service, self._worker = bodies._models("")

        def service_of(path, **options):
            model = Model.load(path, threads=1, date="2025-01-01", **options)
            return replace(service, model=model._loaded)

        self._chats = []
        for number, sign in enumerate(SIGNS):
            template = FUSSY * (number > 4) + bodies.TEMPLATE.replace("SIGN", sign)
            if number:
                raw = raw_model("qwen2")
                raw.keys["tokenizer.chat_template"] = template
                path = raw.write(self.folder / str(number))
            else:
                path = saying(self.folder / "scripted", *REPLY, template=template)
            self._chats.append(service_of(path, ctx_size=CTX_SIZE))
        self._encoders = {
            route: service_of(write_encoder(self.folder / name, name))
            for route, name in ENCODERS.items()
        }

    def examples(self):
        for form, route, body in self._bodies():
            request = {"custom_id": "a", "method": "POST", "url": route, "body": body}
            yield {"form": form, "request": request}

    def _bodies(self):
        short = {"messages": [USER], "max_tokens": 4, "seed": 1}
        for chat in *bodies.CHATS, *bodies.SHARED:
            yield 1, CHAT, short | {"messages": bodies.MESSAGES} | chat
        for form in range(len(SIGNS)):
            yield form, CHAT, short | {"messages": CONVERSATION, "tools": TOOLS}
            schema = {"properties": {"p": PROPERTIES[form % len(PROPERTIES)]}}
            tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
            yield form, CHAT, short | {"tools": tools, "tool_choice": "required"}
        for schema in PROPERTIES:
            wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
            yield 1, CHAT, short | {"response_format": wanted}
        for fields in (
            {"guided_choice": ["a", "a b"], "min_tokens": 1},
            {"structured_outputs": {"regex": "(?i)a|[0-9]{2}"}, "stop_token_ids": [5]},
            {"grammar": 'root ::= "a" b*\nb ::= [0-9] | .', "typical_p": 1, "think": "low"},
        ):
            yield 1, CHAT, short | fields
        for body in bodies.COMPLETIONS:
            yield 1, "/v1/completions", body | {"max_tokens": 2}
        for route, body in bodies.OTHERS:
            yield 2, route, body
        yield 1, "/v1/responses", bodies.RESPONSE | RARE_IN_RESPONSES
        yield 1, "/v1/messages", bodies.MESSAGE | RARE_IN_MESSAGES
        for stream in {"stream": False}, {"stream": True}:
            tool = {"name": "f", "input_schema": {}}
            yield 0, "/v1/messages", stream | {"messages": [USER], "tools": [tool], "max_tokens": 4}
            tools = [{"type": "custom", "name": "f"}]
            yield (
                0,
                "/v1/responses",
                stream | {"input": "a", "tools": tools, "max_output_tokens": 4},
            )
            yield 0, CHAT, stream | short | {"tools": TOOLS, "logprobs": True}
        yield 0, "/v1/embeddings", {"input": ["a", [1, 5, 2]], "encoding_format": "base64"}
        yield 0, "/v1/rerank", {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1}

    def check(self, form, request):
        route = request.get("url")
        is_routed = isinstance(route, str) and route in ROUTES
        if self.one_in(31) or not is_routed:
            cancellation = Cancellation()
            cancellation.cancel()  # The line is read, and no answer is computed.
            assert_is_json(self._worker.answer(Line(1, json.dumps(request).encode()), cancellation))
        if not is_routed:
            return
        service = self._encoders.get(route, self._chats[form % len(SIGNS)])
        data = json.dumps(request.get("body")).encode()
        try:
            body = parse_body(CTX_SIZE, route, data)
            job = prepare(service, route, body, Cancellation(), 1)
            if not job.computes or (self.one_in(16) and _is_short(route, body)):
                with job.reporting(500):
                    for item in job.events() if job.is_streamed else [job.response()]:
                        assert_is_json(encode_json(item))
        except ApiError as error:
            assert error.status == 400, error
            assert_is_json(encode_json(error.body()))


def _is_short(route, body):
    lengths = [body[name] for name in LENGTHS if body.get(name) is not None]
    is_bounded = lengths and all(length in range(31) for length in lengths)
    return route in ENCODERS or (is_bounded and body.get("n") in (None, 1, 2))
