"""From a route and a request's bytes to a job. The tokenizer's two routes are here too."""

import re
from collections.abc import Container
from contextlib import suppress

from jmodels_cli.chat.templates import ALWAYS_RENDERED
from jmodels_cli.serving import anthropic_api, ollama_api
from jmodels_cli.serving.embeddings_api import EmbeddingsJob, RerankJob
from jmodels_cli.serving.job import Job, Service
from jmodels_cli.serving.openai_api import MAX_CHOICES, TOO_MANY_CHOICES, ChatJob, CompletionJob
from jmodels_cli.serving.protocol import (
    ApiError,
    Cancellation,
    Fields,
    Json,
    Protocol,
    as_api_errors,
    parse_json,
)
from jmodels_cli.serving.responses_api import ResponsesJob
from jmodels_cli.tokenizer import too_long

MAX_TOKENIZED = ALWAYS_RENDERED
# This cannot match within a string, where the quotes would be escaped.
TOKEN_IDS = re.compile(rb'"prompt"\s*:\s*(\[[\[\]0-9, \t\r\n]*)')


class TokenizerJob(Job):
    """These routes take llama.cpp's forms, in which a control token has its spelling."""

    TASK = None
    _body: Json

    def response(self) -> Json:
        return self._body

    def _piece(self, token: int) -> bytes:
        tokenizer = self._model.tokenizer
        is_control = token in tokenizer.vocabulary.control
        return tokenizer.vocabulary.pieces[token] if is_control else tokenizer.piece(token)


class TokenizeJob(TokenizerJob):
    def _read(self, fields: Fields) -> None:
        if len(text := fields.text("content", "")) > MAX_TOKENIZED:
            raise fields.error("content", f"is over the limit of {MAX_TOKENIZED} characters")
        parses_special = fields.flag("parse_special", True)
        adds_special = fields.flag("add_special", False)
        with_pieces = fields.flag("with_pieces", False)
        fields.finish()
        tokenizer = self._model.tokenizer
        tokens = tokenizer.encode(text, parses_special, adds_special)
        if adds_special and tokens[-1:] != tokenizer.closer:  # /v1/embeddings needs it.
            tokens += tokenizer.closer
        self.tokens["prompt"] = len(tokens)
        self._body = {"tokens": list(map(self._described, tokens)) if with_pieces else tokens}

    def _described(self, token: int) -> Json:
        with suppress(UnicodeDecodeError):
            return {"id": token, "piece": self._piece(token).decode()}
        return {"id": token, "piece": list(self._piece(token))}


class DetokenizeJob(TokenizerJob):
    def _read(self, fields: Fields) -> None:
        if len(given := fields.array("tokens")) > MAX_TOKENIZED:
            raise fields.error("tokens", f"is over the limit of {MAX_TOKENIZED}")
        fields.finish()
        self.tokens["prompt"] = len(given)
        pieces = map(self._piece, self._model.tokenizer.checked(given))
        self._body = {"content": b"".join(pieces).decode(errors="replace")}


BATCH_ROUTES: dict[str, type[Job]] = {
    "/v1/chat/completions": ChatJob,
    "/v1/completions": CompletionJob,
    "/v1/responses": ResponsesJob,
    "/v1/embeddings": EmbeddingsJob,
    **dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], RerankJob),
}
ROUTES: dict[str, type[Job]] = {
    **BATCH_ROUTES,
    "/v1/messages": anthropic_api.MessagesJob,
    "/v1/messages/count_tokens": anthropic_api.CountTokensJob,
    "/api/chat": ollama_api.ChatJob,
    "/api/generate": ollama_api.GenerateJob,
    "/api/embed": ollama_api.EmbedJob,
    "/api/embeddings": ollama_api.OldEmbedJob,
    "/tokenize": TokenizeJob,
    "/detokenize": DetokenizeJob,
}


def protocol_of(path: str, headers: Container[str]) -> Protocol:
    """Returns the protocol in which a client expects an error, even for a path that has no job."""
    for route, job in ROUTES.items():
        protocol = job.PROTOCOL
        if protocol.header and (path.startswith(route) or protocol.header in headers):
            return protocol
        if protocol.prefix and path.startswith(protocol.prefix):
            return protocol
    return ROUTES.get(path, Job).PROTOCOL


def parse_body(ctx_size: int, route: str, data: bytes) -> object:
    """Parses a request, but first measures the token ids in it. Parsing millions of them would take
    a hundred MiB, and no other thread could run meanwhile."""
    if ROUTES[route] is CompletionJob and (found := TOKEN_IDS.search(data)):
        *lists, rest = found[1].split(b"]", MAX_CHOICES + 1)
        if b"]" in rest:
            raise ApiError(f"prompt {TOO_MANY_CHOICES}", "prompt")
        for ids in lists:
            if (count := ids.count(b",", ids.rfind(b"[")) + 1) > ctx_size:
                with as_api_errors(400):
                    raise too_long(count, ctx_size)
    return parse_json(data)


def prepare(
    service: Service,
    route: str,
    body: object,
    cancellation: Cancellation,
    default_seed: int | None = None,
) -> Job:
    """Checks and tokenizes a request, and generates nothing yet."""
    with as_api_errors(400):
        return ROUTES[route](service, Fields(body), cancellation, default_seed)
