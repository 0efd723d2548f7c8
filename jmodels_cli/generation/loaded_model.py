"""A model in memory, as this package's own code uses it. `Model` is its public face."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jmodels_cli.architectures import build_network
from jmodels_cli.chat.replies import Syntax
from jmodels_cli.chat.templates import ChatFormat, Context, Message, Prompt, check_date
from jmodels_cli.chat.tools import Tool
from jmodels_cli.engine.runner import Runner
from jmodels_cli.engine.settings import Settings
from jmodels_cli.errors import JModelsError, check_flag, check_integer
from jmodels_cli.generation.generation import Engine, Generation
from jmodels_cli.generation.prefix_cache import MemoryCache, PromptCache
from jmodels_cli.generation.request import Options, Request
from jmodels_cli.generation.scheduler import Scheduler
from jmodels_cli.generation.schemas import SchemaCompiler
from jmodels_cli.store import ModelName, open_model
from jmodels_cli.system.resources import free_memory
from jmodels_cli.tokenizer import Tokenizer


@dataclass(frozen=True)
class LoadedModel(Engine):
    context: Context
    chat_format: ChatFormat
    schemas: SchemaCompiler

    @staticmethod
    def load(
        model: ModelName,
        policy: str = "packed",
        ctx_size: int | None = None,
        kv_memory: int | None = None,
        caches_on_disk: bool = False,
        date: object = None,
        **choices: Any,
    ) -> "LoadedModel":
        """`choices` are those of `Settings.choose`. A process that makes one request has no use for
        a prompt cache in memory, and `caches_on_disk` instead."""
        start, settings = time.perf_counter(), Settings.choose(**choices)
        budget = None if kv_memory is None else check_integer("kv_memory", kv_memory, 1) << 20
        day = check_date(date)
        file = open_model(model)
        network = build_network(file, policy, ctx_size)
        cache: PromptCache = MemoryCache(network.graph.cache)
        if caches_on_disk:
            from jmodels_cli.generation.disk_cache import DiskCache

            cache = DiskCache(network.graph.cache, (file.identity, network.conditions))
        with network.weights.packing(settings.threads):
            tokenizer, context = Tokenizer(file.metadata), Context(network.ctx_size)
            network.check_vocabulary(len(tokenizer.vocabulary))
            chat_format = ChatFormat(file.metadata, tokenizer, context, day)
            runner = Runner(network.graph, settings)
        scheduler = Scheduler(runner, budget or free_memory() // 2)
        load_s, schemas = time.perf_counter() - start, SchemaCompiler(tokenizer)
        return LoadedModel(scheduler, tokenizer, cache, load_s, context, chat_format, schemas)

    def close(self) -> None:
        self.scheduler.runner.close()
        self.chat_format.close()
        self.schemas.close()

    def plain_prompt(self, prompt: str | Iterable[int], special: bool = False) -> Prompt:
        if not isinstance(prompt, str):
            return Prompt(self.tokenizer.checked(prompt, self.context.size), Syntax())
        return Prompt(self.tokenizer.encode(prompt, special, ctx_size=self.context.size), Syntax())

    def chat_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None,
        think: bool | None,
        constrained: bool,
        date: object = None,
    ) -> Prompt:
        if tools and constrained:
            raise JModelsError("a reply that must follow json_schema cannot call tools")
        think = None if think is None else check_flag("think", think)
        return self.chat_format.encode(messages, tools, think, constrained, check_date(date))

    def start(self, prompt: Prompt, options: Options) -> Generation:
        room = self.context.room_after(prompt.tokens)
        return Generation(self, Request.checked(prompt, room, options, self.schemas))
