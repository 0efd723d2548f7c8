"""Embeddings and a reranker's scores: from texts to tokens, and from tokens to a vector for each.

Many texts share a pass, each as a sequence of its own, so there is no padding. Nothing is
committed, and the next pass writes over the same pages.
"""

import copy
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jmodels_cli.architectures.layers.network import POOLED, TOKEN_TYPES, Network
from jmodels_cli.engine.batch import Segment
from jmodels_cli.engine.device import Device, never
from jmodels_cli.engine.graph import Graph
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.memory import HEADROOM
from jmodels_cli.engine.native import PAGE, DefaultFloatMode, Floats, round_up
from jmodels_cli.engine.program import Program, buffer_bytes
from jmodels_cli.engine.weights import Store
from jmodels_cli.errors import JModelsError, OutOfMemoryError, check_text, mebibytes
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.system import forks
from jmodels_cli.tokenizer import ContextError, Tokenizer, most_counted

# A decoder's page takes megabytes, however short its text. The pages of a pass stay within this.
MOST_PAGE_BYTES = HEADROOM // 2
# Clients say what a text is for in these words, and models name their prefixes in them.
INPUT_TYPES = ("query", "search_query"), ("document", "passage", "corpus", "search_document")


@dataclass(frozen=True)
class Text:
    tokens: list[int]
    document_start: int | None = None  # BERT gives the tokens from here on its second type.


class TextFormat:
    """Frames texts as the model was trained to see them. Each has a name, such as `line 3`, for the
    error that it is too long."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer = tokenizer
        self._limit = limit
        self._template = metadata.text("tokenizer.chat_template.rerank", "")
        self._opener = tokenizer.opener
        self._closer = tokenizer.closer
        keys = metadata.section("embedding")
        names, texts = (keys.strings(k) if k in keys else [] for k in ("prompt_names", "prompts"))
        self._prefixes = {
            name.decode(errors="replace"): text.decode(errors="replace")
            for name, text in zip(names, texts, strict=False)
        }
        self._default_name = keys.text("default_prompt_name", "")

    def within(self, limit: int) -> "TextFormat":
        """Returns the same format for at most so many tokens, with those that frame a text."""
        twin = copy.copy(self)
        twin._limit = min(limit, self._limit)
        return twin

    def prefix(self, prompt_name: object = None, input_type: str = "") -> str:
        """Returns one of the prefixes that the model declares, or none for an empty name. An
        `input_type` is only a hint, since clients send it to every model."""
        if prompt_name is None:
            alike = next((words for words in INPUT_TYPES if input_type in words), ())
            known = [
                self._prefixes[name] for name in (input_type, *alike) if name in self._prefixes
            ]
            return max(known, key=bool) if known else self._prefixes.get(self._default_name, "")
        name = check_text("prompt_name", prompt_name)
        if name and name not in self._prefixes:
            offered = ", ".join(map(repr, self._prefixes)) or "none"
            raise JModelsError(f"the model has no prompt named {name[:100]!r}; it has {offered}")
        return self._prefixes.get(name, "")

    def check_framed(self, tokens: list[object]) -> None:
        """Refuses ids that lack the model's opening or closing token. Those are the only sign that
        ids come from this model's tokenizer, since another's are mostly within its range too."""
        opener = self._opener
        closer = self._closer
        self._tokenizer.checked(tokens)
        if not (opener or closer):
            raise JModelsError("it has no opening or closing token to know its own ids by")
        if opener and tokens[:1] != opener:
            raise JModelsError(f"its own ids start with {opener[0]}")
        if closer and tokens[-1:] != closer:
            raise JModelsError(f"its own ids end with {closer[0]}")

    def single(self, text: object, name: str, truncate: bool = False, prefix: str = "") -> Text:
        """Takes a string, or token ids with or without the tokens that frame them. Only a string
        gets the prefix."""
        if isinstance(text, str):
            tokens = self._encode(prefix + check_text(name, text), name, truncate)
        elif not isinstance(text, Iterable) or isinstance(text, bytes):
            raise JModelsError(f"{name} must be a string or token ids, not {type(text).__name__}")
        else:
            tokens = self._tokenizer.checked(text)
            if tokens[:1] == self._opener:
                tokens = tokens[1:]
            if tokens[-1:] == self._closer:
                tokens = tokens[:-1]
        return Text(self._fitted(self._opener + tokens, self._closer, name, truncate))

    def pair(
        self,
        query: str,
        document: object,
        name: str,
        truncate: bool = False,
        document_limit: int | None = None,
    ) -> Text:
        """Truncating takes tokens from the longer of the two, once the document is within its own
        limit."""
        texts = {"query": check_text("the query", query), "document": check_text(name, document)}
        name += ", with the query,"
        if self._template:
            if document_limit:
                start = self._tokenizer.encode_start(texts["document"], document_limit)
                if len(start) > document_limit:
                    texts["document"] = self._tokenizer.decode(start[:document_limit])
            return self._templated(texts, name, truncate)
        first, second = (self._encode(text, name, truncate) for text in texts.values())
        second = second[:document_limit]
        separator = self._tokenizer.separator
        if truncate:
            room = max(0, self._limit - len(self._opener + separator + self._closer))
            # An odd token goes to the longer of the two.
            half = (room + 1) // 2 if len(first) > len(second) else room // 2
            first = first[: max(half, room - len(second))]
        first = self._opener + first + separator
        return Text(self._fitted(first + second, self._closer, name, truncate), len(first))

    def _templated(self, texts: dict[str, str], name: str, truncate: bool) -> Text:
        """Fills in a decoder's reranking template. What follows the document is never cut."""
        start, mark, end = self._template.rpartition("{document}")
        prompt = re.sub(
            "{(query|document)}", lambda m: self._tokenizer.protect(texts[m[1]]), start + mark
        )
        closer = self._tokenizer.encode_start(end, math.inf, special=True)
        tokens = self._encode(prompt, name, truncate, special=True)
        return Text(self._fitted(tokens, closer, name, truncate))

    def _encode(self, text: str, name: str, truncate: bool, special: bool = False) -> list[int]:
        most = most_counted(text, self._limit)
        tokens = self._tokenizer.encode_start(
            text, min(most, self._limit) if truncate else most, special
        )
        if len(tokens) > most and not truncate:
            raise self._too_long(name, f"more than {most}")
        return tokens

    def _fitted(self, tokens: list[int], closer: list[int], name: str, truncate: bool) -> list[int]:
        if truncate:
            tokens = tokens[: max(1, self._limit - len(closer))]
        if (count := len(tokens) + len(closer)) > self._limit:
            raise self._too_long(name, count)
        if not count:
            raise JModelsError(f"{name} is empty, and this model has no vector for an empty text")
        return tokens + closer

    def _too_long(self, name: str, count: int | str) -> ContextError:
        return ContextError(
            f"{name} has {count} tokens, and the model's limit is {self._limit}; "
            "split it, or cut it with the truncate option"
        )


@dataclass(frozen=True)
class Pooled:
    """What embedding needs of a network, which itself would keep the model's file open."""

    graph: Graph
    pooling: str | None
    normalizes: bool
    token_types: Floats | None
    width: int  # The model may declare that its vectors are cut to this.

    @staticmethod
    def of(network: Network, metadata: Metadata) -> "Pooled":
        graph = network.graph.up_to(POOLED)
        whole = graph.outputs[POOLED].width
        width = min(whole, metadata.integer("embedding.truncate_dim", whole))
        return Pooled(graph, network.pooling, network.normalizes, network.token_types, width)


class Embedder:
    """Runs a model's graph as far as its pooled output. Threads take turns, a pass at a time."""

    def __init__(self, pooled: Pooled, store: Store, device: Device) -> None:
        self._graph = pooled.graph
        self._device = device
        self.width = pooled.width
        self.pooling = pooled.pooling
        # Unless this holds, a vector's length may be other than 1.
        self.gives_units = pooled.normalizes and self.width == self._graph.outputs[POOLED].width
        self._normalizes = pooled.normalizes
        self._types = pooled.token_types
        self._program: Program | None = Program(device, self._graph, store)
        self._sequences: list[Sequence] = []
        self._most_texts = max(1, MOST_PAGE_BYTES // max(1, self._graph.cache.size(1)))
        self.after_fork()
        forks.register(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def close(self) -> None:
        self._program = None
        self._sequences = []

    def vectors(
        self, texts: Iterable[Text], size: int | None = None, cancelled: Callable[[], bool] = never
    ) -> Iterator[Floats]:
        """Yields each text's vector. With a `size`, it is cut to that and has a length of 1."""
        for row in self._outputs(texts, cancelled):
            if size and size < len(row):
                yield unit(row[:size])
            else:  # As in sentence-transformers, the model's own cut comes last.
                yield (unit(row) if self._normalizes else row)[: self.width]

    def scores(
        self, pairs: Iterable[Text], cancelled: Callable[[], bool] = never
    ) -> Iterator[float]:
        """Yields each pair's logit. Of two outputs, the first is for yes and the second for no."""
        for row in self._outputs(pairs, cancelled):
            with DefaultFloatMode():
                score = float(row[0] - row[1] if len(row) > 1 else row[0])
            yield score

    def _outputs(self, texts: Iterable[Text], cancelled: Callable[[], bool]) -> Iterator[Floats]:
        """Reads only a pass ahead. If a text is refused, those before it still get their rows."""
        batch: list[Text] = []
        room = 0
        waiting = iter(texts)
        while True:
            try:
                text = next(waiting, None)
            except JModelsError:
                yield from self._run(batch, cancelled)
                raise
            if text is None or len(text.tokens) > room or len(batch) == self._most_texts:
                yield from self._run(batch, cancelled)
                batch = []
                room = self._device.settings.batch_size
            if text is None:
                return
            batch.append(text)
            room -= len(text.tokens)

    def _run(self, texts: list[Text], cancelled: Callable[[], bool]) -> list[Floats]:
        if not texts:
            return []
        rows = sum(len(text.tokens) for text in texts)
        layout = self._graph.cache
        with self._lock:
            if (program := self._program) is None:
                raise JModelsError("the model is closed")
            if rows > program.rows and self._graph.is_causal:
                return self._run_in_parts(program, texts[0].tokens, cancelled)
            if rows > program.rows:
                rows = round_up(rows, PAGE)
                self._make_room(rows, buffer_bytes(self._graph, rows) + layout.growth(rows))
                program = self._program = Program(self._device, self._graph, program.store, rows)
            sequences = self._sequences
            sequences += (Sequence(layout) for _ in range(len(sequences), len(texts)))
            segments = list(map(self._segment, sequences, texts))
            return list(program.run(segments, cancelled, self._inputs(texts))[POOLED])

    def _run_in_parts(
        self, program: Program, tokens: list[int], cancelled: Callable[[], bool]
    ) -> list[Floats]:
        """A decoder takes a long text as it takes a prompt."""
        self._make_room(len(tokens), self._graph.cache.size(len(tokens)))
        sequence = Sequence(self._graph.cache)
        rows = []
        for start in range(0, len(tokens), program.rows):
            segment = self._segment(sequence, Text(tokens[start : start + program.rows]))
            rows.append(program.run([segment], cancelled)[POOLED][0])
            sequence.commit(len(segment.tokens))
        return [rows[0 if self.pooling == "first" else -1]]

    def _segment(self, sequence: Sequence, text: Text) -> Segment:
        sequence.reserve(len(text.tokens))
        pooled_row = 0 if self.pooling == "first" else len(text.tokens) - 1
        return Segment("prompt", sequence, text.tokens, [pooled_row])

    def _inputs(self, texts: list[Text]) -> dict[str, Floats]:
        if self._types is None:
            return {}
        kinds = [np.arange(len(t.tokens)) >= (t.document_start or math.inf) for t in texts]
        return {TOKEN_TYPES: self._types[:2].take(np.concatenate(kinds), axis=0, mode="clip")}

    def _make_room(self, tokens: int, size: int) -> None:
        if not self._device.memory.make_room(size):
            raise OutOfMemoryError(
                f"a text of {tokens} tokens needs {mebibytes(size)} of memory, which is not free"
            )


def unit(vector: Floats) -> Floats:
    """The squares are exact as doubles, and fsum rounds their sum once, so no order matters."""
    with DefaultFloatMode():
        wide = vector.astype(np.float64)
        return (wide / (math.sqrt(math.fsum((wide * wide).tolist())) or 1)).astype(np.float32)
