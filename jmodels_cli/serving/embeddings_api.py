"""OpenAI's /v1/embeddings, and /v1/rerank as llama.cpp, Cohere and Jina have it."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Context, Decimal
from functools import partial
from typing import Any

from jmodels_cli.engine.device import AbortedError
from jmodels_cli.engine.native import Floats
from jmodels_cli.errors import JModelsError
from jmodels_cli.generation.embedding import Text, TextFormat
from jmodels_cli.serving.job import Job
from jmodels_cli.serving.protocol import Fields, Json
from jmodels_cli.tokenizer import ContextError

MAX_TEXTS = 8192  # OpenAI takes 2,048.


class PooledJob(Job):
    _texts: list[Text]

    @property
    def computes(self) -> bool:
        return True

    @contextmanager
    def reporting(self, status: int) -> Iterator[None]:
        with super().reporting(status):
            try:
                yield
            except ContextError as error:  # Its client may have no way to send the option.
                raise ContextError(f"{error}, which `serve --truncate` sets for all") from None

    def _read_format(self, fields: Fields) -> tuple[TextFormat, bool]:
        """Returns the format for the request's limit, and whether texts are cut to fit it."""
        truncate = fields.flag("truncate", self._service.truncate)
        limit = fields.integer("truncate_prompt_tokens", None, -1)  # It is vLLM's.
        if limit == 0:
            raise fields.error(
                "truncate_prompt_tokens", "must be above 0, or -1 for the model's limit"
            )
        if limit is None or limit < 0:
            return self._model.text_format, truncate or limit is not None
        return self._model.text_format.within(limit), True

    def _counted(self, fields: Fields, name: str, items: object) -> Iterator[tuple[Any, str]]:
        """Yields each item with its name."""
        if not isinstance(items, list) or not 0 < len(items) <= MAX_TEXTS:
            raise fields.error(name, f"must have 1 to {MAX_TEXTS} texts")
        for index, item in enumerate(items):
            self._cancellation.check()
            yield item, f"{name}[{index}]"

    @contextmanager
    def _computing(self) -> Iterator[Json]:
        """Yields the keys that both responses have."""
        self.tokens["prompt"] = count = sum(len(text.tokens) for text in self._texts)
        usage = {"prompt_tokens": count, "total_tokens": count}
        about: Json = {"id": self.id, "created": self._created, "model": self._service.name}
        try:
            yield about | {"object": "list", "usage": usage}
        except AbortedError:
            self._cancellation.check()
            raise


class EmbeddingsJob(PooledJob):
    TASK = "embed"
    ID_PREFIX = "embd-"

    def _read(self, fields: Fields) -> None:
        given = fields.take("input")
        text_format, truncate = self._read_format(fields)
        self._is_base64 = fields.choice("encoding_format", "float", "base64") == "base64"
        self._size = fields.integer("dimensions", None, 1, self._model.embedder.width)
        prefix = self._model.text_format.prefix(
            fields.take("prompt_name"), fields.text("input_type", "")
        )
        fields.finish()
        if isinstance(given, str) or (given and isinstance(given, list) and type(given[0]) is int):
            given = [given]
        self._texts = []
        for item, name in self._counted(fields, "input", given):
            if isinstance(item, list):
                self._check_ids(fields, name, item)
            self._texts.append(text_format.single(item, name, truncate, prefix))

    def _check_ids(self, fields: Fields, name: str, ids: list[object]) -> None:
        try:
            self._model.text_format.check_framed(ids)
        except JModelsError as error:
            raise fields.error(
                name,
                f"is not known to be in this model's tokens: {error}. Send text; LangChain sends "
                "OpenAI's ids unless it is given check_embedding_ctx_length=False",
            ) from None

    def response(self) -> Json:
        with self._computing() as body:
            vectors = self._model.embedder.vectors(
                self._texts, self._size, self._cancellation.is_set
            )
            data = [
                {"object": "embedding", "index": index, "embedding": partial(self._encoded, vector)}
                for index, vector in enumerate(vectors)
            ]
        return body | {"data": data}

    def _encoded(self, vector: Floats) -> object:
        if self._is_base64:
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class RerankJob(PooledJob):
    TASK = "rerank"
    ID_PREFIX = "rerank-"

    def _read(self, fields: Fields) -> None:
        query = fields.text("query")
        given = fields.take("documents")
        self._count = fields.integer("top_n", None, 0)
        text_format, truncate = self._read_format(fields)
        limit = fields.integer("max_tokens_per_doc", 0, 0) or None  # It is Cohere's.
        truncate |= limit is not None
        fields.take("priority")
        self._returns_documents = fields.flag("return_documents", False)
        fields.finish()
        self._documents = []
        self._texts = []
        for item, name in self._counted(fields, "documents", given):
            text = item.get("text") if isinstance(item, dict) else item
            self._documents.append(text)
            self._texts.append(text_format.pair(query, text, name, truncate, limit))

    def response(self) -> Json:
        with self._computing() as body:
            scores = list(self._model.embedder.scores(self._texts, self._cancellation.is_set))
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._count]
        results: list[Json] = [{"index": index, **relevance(scores[index])} for index in best]
        if self._returns_documents:
            for result in results:
                result["document"] = {"text": self._documents[result["index"]]}
        return body | {"results": results}


def relevance(logit: float) -> Json:
    """Clients expect a score from 0 to 1. Unlike libm's, this sigmoid is the same everywhere."""
    exact = Context(prec=24, traps=[])
    score = exact.divide(1, exact.add(1, exact.exp(Decimal(-float(logit)))))
    return {"relevance_score": float(score), "logit": logit}
