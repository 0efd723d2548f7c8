"""The public face of a loaded model."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.architectures import build_network
from jmodels_cli.choices import DEFAULT_BATCH_SIZE
from jmodels_cli.engine.isa import choose_isa
from jmodels_cli.engine.limits import free_memory
from jmodels_cli.engine.prompt_cache import MemoryCache
from jmodels_cli.engine.runner import Runner
from jmodels_cli.engine.scheduler import Client, Scheduler
from jmodels_cli.engine.settings import Settings
from jmodels_cli.errors import JModelsError, check_flag, check_integer
from jmodels_cli.generation.request import Options, Request
from jmodels_cli.generation.schema import SchemaCompiler
from jmodels_cli.generation.stream import Engine, Stream
from jmodels_cli.locate import ModelName, open_model
from jmodels_cli.text.chat import ChatFormat, Message
from jmodels_cli.text.reply import Syntax
from jmodels_cli.text.tokenizer import Tokenizer
from jmodels_cli.text.tool_calls import Tool

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ContextError(JModelsError):
    """A prompt is too long."""


@dataclass(frozen=True)
class _Parts(Engine):
    chat_format: ChatFormat
    schemas: SchemaCompiler
    ctx_size: int
    identity: object  # of all that the logits depend on


class Model:
    """A model in memory, from `Model.load`. Threads may share one."""

    def __init__(self, parts: _Parts) -> None:
        self._open_parts: _Parts | None = parts

    @classmethod
    def load(
        cls,
        model: ModelName,
        *,
        threads: int | None = None,
        decode_threads: int | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        ctx_size: int | None = None,
        policy: str = "packed",
        isa: str | None = None,
        disable_neon: bool = False,
        disable_avx2: bool = False,
        kv_memory: int | None = None,
    ) -> "Model":
        """Loads a GGUF file, a safetensors folder, or `owner/repo[:QUANT]` from Hugging Face."""
        start = time.perf_counter()
        isa = choose_isa(isa, disable_neon, disable_avx2)
        settings = Settings.choose(isa, threads, decode_threads, batch_size)
        budget = None if kv_memory is None else check_integer("kv_memory", kv_memory, 1) << 20
        file = open_model(model)
        network = build_network(file, policy, ctx_size)
        with network.weights.packing(settings.threads):
            tokenizer = Tokenizer(file.metadata)
            network.check_vocabulary(len(tokenizer.vocabulary))
            chat_format = ChatFormat(file.metadata, tokenizer)
            runner = Runner(network.graph, settings)
        scheduler = Scheduler(runner, budget or free_memory() // 2)
        engine = scheduler, tokenizer, MemoryCache(network.graph.cache), time.perf_counter() - start
        identity = file.identity, network.conditions
        return cls(
            _Parts(*engine, chat_format, SchemaCompiler(tokenizer), network.ctx_size, identity)
        )

    def close(self) -> None:
        """Stops the threads and frees the weights."""
        parts, self._open_parts = self._open_parts, None
        if parts:
            parts.scheduler.runner.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def has_chat_template(self) -> bool:
        return self._parts.chat_format.available

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """With BOS if the model wants it. `special` parses control tokens that are spelled out."""
        return self._parts.tokenizer.encode(text, special)

    def detokenize(self, ids: Iterable[int]) -> str:
        """Control tokens print nothing."""
        return self._parts.tokenizer.decode(ids)

    def logits(
        self, ids: Iterable[int], *, rows: Iterable[int] | None = None
    ) -> NDArray[np.float32]:
        """For each token, the scores of the next. `rows` picks some, indexed as in a list."""
        scheduler, client = self._parts.scheduler, Client()
        runner = scheduler.runner
        tokens = self._fitting(self._parts.tokenizer.checked(ids), spare=0)
        count = len(tokens)
        if rows is not None and not isinstance(rows, Iterable):
            raise JModelsError(f"rows must be a list of integers, not {rows!r}")
        picked = [
            check_integer("a row", row, -count, count - 1) % count
            for row in (range(count) if rows is None else rows)
        ]
        wanted = sorted(set(picked))
        result, done = np.empty((len(wanted), runner.graph.logits.width), np.float32), 0
        with scheduler.admitted(client, count):
            for span in runner.batches(runner.new_sequence(), tokens, wanted):
                result[done : done + len(span.wanted)] = scheduler.forward(client, span)
                done += len(span.wanted)
        return result if picked == wanted else result[np.searchsorted(wanted, picked)]

    def generate(self, prompt: str | Iterable[int], **options: "Unpack[Options]") -> Stream:
        """Continues a text, or token ids, with no chat template."""
        tokenizer = self._parts.tokenizer
        tokens = tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.checked(prompt)
        return self._stream(tokens, Syntax(), options)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        think: bool | None = None,
        **options: "Unpack[Options]",
    ) -> Stream:
        """The assistant's reply to messages, which like the tools are in OpenAI's form."""
        constrained = options.get("json_schema") is not None
        if tools and constrained:
            raise JModelsError("a reply that must follow json_schema cannot call tools")
        think = None if think is None else check_flag("think", think)
        prompt = self._parts.chat_format.encode(messages, tools, think, constrained)
        return self._stream(prompt.tokens, prompt.syntax, options)

    def _cache_prompts_on_disk(self) -> None:
        """For a process that makes one request, and so has no use for a cache in memory."""
        from jmodels_cli.engine.prompt_store import DiskCache

        cache = DiskCache(self._parts.scheduler.runner.graph.cache, self._parts.identity)
        self._open_parts = replace(self._parts, cache=cache)

    @property
    def _parts(self) -> _Parts:
        if self._open_parts is None:
            raise JModelsError("the model is closed")
        return self._open_parts

    def _stream(self, prompt: list[int], syntax: Syntax, options: Options) -> Stream:
        parts = self._parts
        room = parts.ctx_size - len(self._fitting(prompt, spare=1))
        return Stream(parts, Request.checked(prompt, syntax, room, options, parts.schemas))

    def _fitting(self, tokens: list[int], spare: int) -> list[int]:
        if not tokens:
            raise JModelsError("the prompt is empty")
        if len(tokens) + spare > self._parts.ctx_size:
            raise ContextError(
                f"the prompt has {len(tokens)} tokens, which does not fit a context of "
                f"{self._parts.ctx_size}{' with room for a reply' * spare}"
            )
        return tokens
