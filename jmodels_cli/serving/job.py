"""A request that has been checked, and gives its response whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from jmodels_cli.generation.generation import Generation
from jmodels_cli.serving.requests import Fields

Json = dict[str, Any]


class Job(ABC):
    """Its choices run one after another, on the thread that reads it."""

    ID_PREFIX: str
    WHOLE_OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, fields: Fields, model_name: str) -> None:
        self.generations: list[Generation] = []
        self.is_streamed = fields.flag("stream", False)
        stream_options = fields.within("stream_options")
        self._streams_usage = stream_options.flag("include_usage", False)
        stream_options.flag("include_obfuscation", False)
        stream_options.finish()
        self._choices_per_prompt = 1
        self._head = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }

    def abort(self) -> None:
        for generation in self.generations:
            generation.abort()

    def whole(self) -> Json:
        choices = [{"index": n, **self._whole_choice(n)} for n in range(len(self.generations))]
        return self._head | {
            "object": self.WHOLE_OBJECT,
            "choices": choices,
            "usage": self._usage(),
        }

    def chunks(self) -> Iterator[Json]:
        head = (
            self._head
            | {"object": self.CHUNK_OBJECT}
            | ({"usage": None} if self._streams_usage else {})
        )
        for index in range(len(self.generations)):
            for choice in self._choice_chunks(index):
                yield head | {"choices": [{"index": index, "finish_reason": None, **choice}]}
        if self._streams_usage:
            yield head | {"choices": [], "usage": self._usage()}

    @abstractmethod
    def _whole_choice(self, index: int) -> Json: ...

    @abstractmethod
    def _choice_chunks(self, index: int) -> Iterator[Json]: ...

    def _usage(self) -> Json:
        results = [generation.result() for generation in self.generations]
        firsts = results[:: self._choices_per_prompt]
        prompt = sum(result.prompt_tokens for result in firsts)
        completion = sum(len(result.token_ids) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
        }
