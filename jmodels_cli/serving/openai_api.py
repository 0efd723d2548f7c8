"""OpenAI's chat and completions APIs: from a request's body to its response, whole or in chunks."""

import codecs
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar, cast

from jmodels_cli.chat.messages import Message, text_part
from jmodels_cli.chat.templates import Chat, Prompt
from jmodels_cli.files.pictures import Picture
from jmodels_cli.generation.loop import Generation
from jmodels_cli.generation.result import Result, TokenLogProbabilities
from jmodels_cli.options import DEFAULT_MAX_TOKENS, Options, constraint_of
from jmodels_cli.serving import history
from jmodels_cli.serving.job import (
    Job,
    call_with_id,
    described_logprobs,
    function_tools,
    tool_call,
    whole_parts,
)
from jmodels_cli.serving.protocol import ApiError, Fields, Json
from jmodels_cli.serving.request_options import (
    EFFORTS,
    MAX_TOP_LOGPROBS,
    with_thinking,
    with_verbosity,
)
from jmodels_cli.tokenizer import Tokenizer

MAX_CHOICES = 128
MAX_LOGPROBS = 4_000_000  # A response holds about 80 bytes for each.
DEFAULT_COMPLETION_TOKENS = 16
TOO_MANY_CHOICES = f"and n together must make {MAX_CHOICES} choices or fewer"

ROLES = "system", "developer", "user", "assistant", "tool"
DELTA_KEYS = {"reasoning": "reasoning_content", "text": "content"}


class ChoicesJob(Job):
    """A request with one or more choices, which are generated one after another."""

    RESPONSE_OBJECT: str
    CHUNK_OBJECT: str
    EMPTY_CHUNK: ClassVar[Json]

    def response(self) -> Json:
        def choice(index: int) -> Json:
            return {"index": index, **self._choice(index, self._next_generation())}

        choices = [partial(choice, index) for index in range(len(self._pending))]
        kind = self.RESPONSE_OBJECT
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage}

    def events(self) -> Iterator[Json]:
        for index in range(self._choice_count):
            for choice in self._choice_chunks(index, self._next_generation()):
                yield self._chunk(index, choice)
        if self._streams_usage:
            yield self._chunk(0, {}) | {"choices": [], "usage": self._usage()}

    def outgoing(self, event: Json) -> list[Json]:
        if any(choice["finish_reason"] for choice in event.get("choices", ())):
            self._choices_sent += 1
        return [event]

    def progress(self) -> list[Json]:
        is_open = self._choices_sent < self._choice_count
        return [self._chunk(self._choices_sent, self.EMPTY_CHUNK)] if is_open else []

    def _chunk(self, index: int, choice: Json) -> Json:
        usage = {"usage": None} if self._streams_usage else {}
        choices = [{"index": index, "finish_reason": None, **choice}]
        return {**self._head, "object": self.CHUNK_OBJECT, **usage, "choices": choices}

    @abstractmethod
    def _choice(self, index: int, generation: Generation) -> Json: ...

    @abstractmethod
    def _choice_chunks(self, index: int, generation: Generation) -> Iterator[Json]: ...

    def _read_shared(self, fields: Fields, max_tokens: int) -> Options:
        """Reads the fields that both routes have."""
        self._head = {"id": self.id, "created": self._created, "model": self._service.name}
        self.is_streamed = fields.flag("stream", False)
        stream_options = fields.within("stream_options")
        self._streams_usage = stream_options.flag("include_usage", False)
        stream_options.flag("include_obfuscation", False)
        stream_options.finish()
        self._choices_per_prompt = fields.integer("n", 1, 1, MAX_CHOICES)
        fields.choice("best_of", 1)
        fields.choice("modalities", ["text"])
        limit = fields.integer("max_tokens", self._usual.get("max_tokens", max_tokens), -1)
        limit = fields.integer("max_completion_tokens", limit, -1)
        return self._options(fields, limit, _schema(fields))

    def _start(self, prompts: list[Prompt], options: Options, top_field: str) -> None:
        """Sets up a generation for each choice of each prompt. `top_field` is the name under which
        this route asks for alternatives to each token."""
        scored_tokens = 0
        choices = self._choices_per_prompt
        for prompt in prompts:
            room = self._model.context.room_after(prompt.tokens)
            scored_tokens += min(options["max_tokens"], room)
            scored_tokens += len(prompt.tokens) if options.get("prompt_logprobs") else 0
        top = options["logprobs"]
        seed = options["seed"]
        if top is not None and (count := scored_tokens * choices * (top + 1)) > MAX_LOGPROBS:
            raise ApiError(
                f"the response could hold {count} log-probabilities, and the limit is "
                f"{MAX_LOGPROBS}; lower max_tokens, n or {top_field}, or split the request",
                top_field,
            )
        self._choice_count = len(prompts) * choices
        self._choices_sent = 0
        for prompt in prompts:
            for n in range(choices):
                self._add(
                    prompt, options | {"seed": None if seed is None else (seed + n) % (1 << 64)}
                )

    def _finish_choice(self, index: int, generation: Generation) -> Result:
        return self._finish(generation, counts_prompt=index % self._choices_per_prompt == 0)

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.tokens["prompt"],
            "completion_tokens": self.tokens["completion"],
            "total_tokens": self.tokens["prompt"] + self.tokens["completion"],
            "prompt_tokens_details": {"cached_tokens": self.tokens["cached"]},
            "completion_tokens_details": {"reasoning_tokens": self.tokens["reasoning"]},
        }


class ChatJob(ChoicesJob):
    ID_PREFIX = "chatcmpl-"
    RESPONSE_OBJECT = "chat.completion"
    TAKES_PICTURES = True
    CHUNK_OBJECT = "chat.completion.chunk"
    EMPTY_CHUNK: ClassVar[Json] = {"delta": {}, "logprobs": None}

    def _read(self, fields: Fields) -> None:
        options = self._read_shared(fields, DEFAULT_MAX_TOKENS)
        continues = fields.flag("continue_final_message", False)
        fields.choice("add_generation_prompt", not continues)
        fields.choice("suffix", "")
        fields.refuse_unless("echo", False)
        fields.refuse_unless("functions", [])
        tools = function_tools(fields)
        chat = Chat(
            with_verbosity(_messages(fields, bool(tools), self._attachments), fields),
            tools,
            fields.take("tool_choice"),
            fields.flag("parallel_tool_calls", True),
            constrains_answer=constraint_of(options) is not None,
            continues=continues,
        )
        chat = with_thinking(
            chat, fields, fields.choice("reasoning_effort", None, "none", *EFFORTS)
        )
        self._has_logprobs = fields.flag("logprobs", False)
        top = fields.integer("top_logprobs", 0, 0, MAX_TOP_LOGPROBS)
        if top and not self._has_logprobs:
            raise fields.error("top_logprobs", "needs logprobs to be true")
        fields.finish()
        options["logprobs"] = top if self._has_logprobs else None
        self._start([self._prompt(chat)], options, "top_logprobs")

    def _choice(self, index: int, generation: Generation) -> Json:
        result = self._finish_choice(index, generation)
        message: Json = {"role": "assistant", "content": result.text, "refusal": None}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            whole = (call for call in generation.reply.calls if call.is_whole)
            calls = [tool_call(call.id, call.name, call.arguments) for call in whole]
            message |= {"content": result.text or None, "tool_calls": calls}
        logprobs = self._logprobs(result.logprobs or [])
        return {"message": message, "logprobs": logprobs, **_ending(result)}

    def _choice_chunks(self, index: int, generation: Generation) -> Iterator[Json]:
        yield {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        number = -1
        for kind, piece in whole_parts(generation):
            delta: Json
            if kind == "call":
                number += 1
                call = tool_call(piece, call_with_id(generation, piece).name, "")
                delta = {"tool_calls": [{"index": number, **call}]}
            elif kind == "arguments":
                delta = {"tool_calls": [{"index": number, "function": {"arguments": piece}}]}
            else:
                delta = {DELTA_KEYS[kind]: piece}
            yield {"delta": delta, "logprobs": self._logprobs(generation.new_logprobs())}
        result = self._finish_choice(index, generation)
        logprobs = self._logprobs(generation.new_logprobs())
        yield {"delta": {}, "logprobs": logprobs, **_ending(result)}

    def _logprobs(self, entries: list[TokenLogProbabilities]) -> Json | None:
        content = described_logprobs(self._model.tokenizer, entries)
        return {"content": content, "refusal": None} if self._has_logprobs else None


class TextOffsets:
    """Gives each token the index of the character in which it begins. With a `text`, the tokens
    are that text's, which may spell control tokens and lacks the tokenizer's added spaces."""

    def __init__(self, tokenizer: Tokenizer, start: int, text: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._count = start
        self._at = 0
        self._text = None if text is None else text.encode()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, token: int) -> int:
        piece = self._tokenizer.piece(token)
        if self._text is not None:
            spelled = piece or self._tokenizer.vocabulary.pieces[token]
            forms = (form for form in (spelled, piece[1:]) if self._text.startswith(form, self._at))
            piece = next(forms, piece)
            self._at += len(piece)
        if piece and piece[0] & 0xC0 != 0x80:  # Whatever character was begun is over.
            self._count += len(self._decoder.decode(b"", final=True))
        offset = self._count
        self._count += len(self._decoder.decode(piece))
        return offset


class CompletionJob(ChoicesJob):
    ID_PREFIX = "cmpl-"
    RESPONSE_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"
    EMPTY_CHUNK: ClassVar[Json] = {"text": "", "logprobs": None}

    def _read(self, fields: Fields) -> None:
        options = self._read_shared(fields, DEFAULT_COMPLETION_TOKENS)
        self._echoes = fields.flag("echo", False)
        suffix = fields.text("suffix", "")
        self._top = fields.integer("logprobs", None, 0, MAX_TOP_LOGPROBS)
        special = fields.flag("parse_special", self._service.parse_special)
        self._given = _prompts(fields, self._choices_per_prompt)
        fields.choice("verbosity", "medium")
        fields.finish()

        options.update(
            {"logprobs": self._top, "prompt_logprobs": self._echoes and self._top is not None}
        )
        # The longest prompt is the likeliest not to fit, so it is tried before work goes to others.
        encoded = {}
        for index, given in sorted(enumerate(self._given), key=lambda pair: -len(pair[1])):
            self._cancellation.check()
            if not suffix:
                encoded[index] = self._model.plain_prompt(given, special)
            elif isinstance(given, str) and not self._echoes:
                encoded[index] = self._infill(given, suffix)
            else:
                raise ApiError("suffix needs a prompt that is text, and no echo", "suffix")
            self._model.context.room_after(encoded[index].tokens)
        self._prompts = [encoded[index] for index in sorted(encoded)]
        self._start(self._prompts, options, "logprobs")

    def _choice(self, index: int, generation: Generation) -> Json:
        chunks = list(self._choice_chunks(index, generation))
        scores = [chunk["logprobs"] for chunk in chunks]
        merged = scores[0] and {
            key: [item for part in scores for item in part[key]] for key in scores[0]
        }
        return chunks[-1] | {"text": "".join(chunk["text"] for chunk in chunks), "logprobs": merged}

    def _choice_chunks(self, index: int, generation: Generation) -> Iterator[Json]:
        number = index // self._choices_per_prompt
        tokenizer = self._model.tokenizer
        given = self._given[number]
        tokens = self._prompts[number].tokens
        prompt = given if isinstance(given, str) else tokenizer.decode(tokens)
        # A plain prompt has no thinking, so every part is text.
        pieces = (piece for _, piece in generation)
        piece = next(pieces, None)  # The prompt's scores are known once its prefill is over.
        self._cancellation.check()
        if self._echoes:
            scores = [None, *generation.prompt_logprobs]
            offsets = TextOffsets(tokenizer, 0, prompt)
            yield {"text": prompt, "logprobs": self._logprobs(tokens, scores, offsets)}
        offsets = TextOffsets(tokenizer, len(prompt))
        while True:
            entries = generation.new_logprobs()
            # Those who score a text take its last entry for the token after it, even an end token.
            is_wanted = self._echoes or len(generation.tokens) == len(tokens)
            if piece is None and is_wanted and generation.ending_logprobs:
                entries = [*entries, generation.ending_logprobs]
            logprobs = self._logprobs([entry["token_id"] for entry in entries], entries, offsets)
            if piece is None:
                break
            yield {"text": piece, "logprobs": logprobs}
            piece = next(pieces, None)
        yield {"text": "", "logprobs": logprobs, **_ending(self._finish_choice(index, generation))}

    def _logprobs(
        self,
        tokens: list[int],
        entries: Sequence[TokenLogProbabilities | None],
        offsets: TextOffsets,
    ) -> Json | None:
        """Lists the tokens with their scores. The entry for a prompt's first token is None."""
        if self._top is None:
            return None
        return {
            "tokens": list(map(self._text, tokens)),
            "text_offset": list(map(offsets, tokens)),
            "token_logprobs": [entry and entry["logprob"] for entry in entries],
            "top_logprobs": [entry and partial(self._alternatives, entry) for entry in entries],
        }

    def _alternatives(self, entry: TokenLogProbabilities) -> dict[str, float]:
        """Scores the top tokens and the chosen one. Of two with one text, the likelier stays."""
        alternatives: dict[str, float] = {}
        for item in *entry["top_logprobs"], entry:
            alternatives.setdefault(self._text(item["token_id"]), item["logprob"])
        return alternatives

    def _text(self, token: int) -> str:
        return self._model.tokenizer.piece(token).decode(errors="replace")


def _ending(result: Result) -> Json:
    has_called = result.tool_calls and result.finish_reason == "stop"
    ending: Json = {"finish_reason": "tool_calls" if has_called else result.finish_reason}
    if result.choice_probabilities:
        ending["choice_probabilities"] = result.choice_probabilities
    return ending


def _prompts(fields: Fields, choices: int) -> list[str | list[int]]:
    prompt = fields.take("prompt")
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_several else [prompt]
    if len(prompts) * choices > MAX_CHOICES:
        raise fields.error("prompt", TOO_MANY_CHOICES)
    if not all(isinstance(item, str | list) for item in prompts):
        raise fields.error("prompt", "must be a string, a list of token ids, or a list of those")
    return list(prompts)


def _messages(fields: Fields, has_tools: bool, attachments: history.Attachments) -> list[Message]:
    messages = fields.take("messages")
    if not isinstance(messages, list) or not messages:
        raise fields.error("messages", "must be a list with at least one message")
    checked: list[Message] = []
    for index, given in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(given, dict) or given.get("role") not in ROLES:
            raise fields.error(f"{name}.role", f"must be one of {', '.join(ROLES)}")
        message = {key: value for key, value in given.items() if value is not None}
        if message.get("function_call"):
            raise fields.error(f"{name}.function_call", "is not supported")
        if isinstance(parts := message.get("content"), list):
            is_last_user = index == len(messages) - 1 and message["role"] == "user"
            earlier_role = checked[-1]["role"] if checked else None
            is_new = is_last_user and history.may_refuse(earlier_role, has_tools)
            refuse = partial(fields.error, f"{name}.content") if is_new else None
            entries = fields.of_each(parts, f"{name}.content")
            message["content"] = [_part(entry, attachments, refuse) for entry in entries]
        if message.pop("audio", None) and not message.get("content"):
            message["content"] = history.line_for("audio")
        if isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = list(map(_past_call, calls))
        checked.append(message)
    return checked


def _part(
    part: Fields, attachments: history.Attachments, refuse: history.Refuse | None
) -> history.Part:
    kind = part.text("type")
    if kind in ("text", "refusal"):
        return text_part(part.text(kind))
    if kind != "image_url":
        return attachments.other(kind, refuse)
    given = part.take(kind)
    url = given.get("url") if isinstance(given, dict) else given
    return attachments.picture(Picture.of_url, url, refuse)


def _past_call(call: object) -> object:
    match call:
        case {"function": {"arguments": arguments} as function, **rest}:
            mended = {**function, "arguments": history.past_arguments(arguments)}
            return {**rest, "function": mended}
    return call


def _schema(fields: Fields) -> Json | None:
    wanted = fields.within("response_format")
    kind = wanted.choice("type", "text", "json_object", "json_schema")
    schema = wanted.take("schema") if kind != "text" else None  # It is llama.cpp's place for one.
    if kind == "json_schema":
        schema = wanted.within("json_schema").take("schema", schema)
    elif kind == "json_object":
        schema = schema or {"type": "object"}
    wanted.finish()
    if kind != "text" and not isinstance(schema, dict):
        raise ApiError("response_format.json_schema.schema must be an object", "response_format")
    return cast(Json | None, schema)
