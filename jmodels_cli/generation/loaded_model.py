"""A model in memory, as this package's own code uses it. `Model` is its public face."""

import copy
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any

from jmodels_cli.architectures import build_network, has_draft_head, is_draft_head
from jmodels_cli.architectures.layers.network import POOLED, Network, require_task
from jmodels_cli.chat.replies import Syntax
from jmodels_cli.chat.templates import ChatFormat, Context, Prompt, check_date
from jmodels_cli.engine import kv_cache
from jmodels_cli.engine.device import Device, Settings
from jmodels_cli.engine.memory import MemoryAccount
from jmodels_cli.engine.native import DefaultFloatMode, Floats
from jmodels_cli.engine.program import Program, Segment
from jmodels_cli.engine.weights import DEFAULT_NUMERICS, Numerics
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.adapters import Adapter, open_adapter
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.generation.constraints import GrammarCompiler
from jmodels_cli.generation.drafters import DraftModel, check_same_vocabulary
from jmodels_cli.generation.embedding import Embedder, Pooled, TextFormat
from jmodels_cli.generation.prompt_cache import DiskCache, MemoryCache, PromptCache
from jmodels_cli.generation.sampling import recommended_options
from jmodels_cli.generation.scheduler import Request, Scheduler
from jmodels_cli.generation.speculation import Speculation
from jmodels_cli.options import checked
from jmodels_cli.reporting import log
from jmodels_cli.store.loading import loading
from jmodels_cli.store.resolving import ModelName, open_model
from jmodels_cli.tokenizer import Tokenizer


class LoadedModel:
    """Weights and a program on a device, with the scheduler and prompt cache of its requests."""

    speculation: Speculation | None
    device: Device
    scheduler: Scheduler
    _embedder: Embedder | None

    def __init__(
        self,
        file: GGUFFile,
        device: Device,
        numerics: Numerics = DEFAULT_NUMERICS,
        ctx_size: int | None = None,
        needs_tokens: int = 1,
        reads_text: bool = False,
        date: str | None = None,
        speculate: bool = False,
        draft: GGUFFile | None = None,
        adapter: Adapter | None = None,
        task: str | None = "generate",
        template: str | None = None,
    ) -> None:
        """Unless it `reads_text`, it takes token ids alone, and any tokenizer will do. A model
        that cannot do the `task` is refused before its weights are read."""
        own_head = file if speculate and has_draft_head(file) else None
        head = (draft if is_draft_head(draft) else None) if draft else own_head
        if draft and not head:
            check_same_vocabulary(draft, file)
        with DefaultFloatMode():
            network = build_network(file, numerics, ctx_size, head, adapter)
            require_task(network.tasks, "generate" if draft else task)
            if needs_tokens > network.ctx_size:
                raise JModelsError(
                    f"the test needs {needs_tokens} tokens, "
                    f"which does not fit a context of {network.ctx_size}"
                )
            self.file, self.numerics, self.kv_layout = file, network.numerics, network.graph.cache
            self.architecture, self.vocabulary_size = network.architecture, network.vocabulary_size
            self.context, self.load_s = Context(network.ctx_size), 0.0
            self.tasks, self._owns_device = network.tasks, True
            self._reads_text = reads_text
            with loading(file, network.weights, device) as store:
                if reads_text:
                    self.tokenizer = Tokenizer(file.metadata)
                    network.check_tokenizer(self.tokenizer)
                    self.chat_format = ChatFormat(
                        file.metadata, self.tokenizer, self.context, date, template
                    )
                    self.grammars = GrammarCompiler(self.tokenizer)
                    self.recommended = recommended_options(file.metadata)
                    self.text_format = TextFormat(file.metadata, self.tokenizer, network.ctx_size)
                self._pooled = Pooled.of(network) if POOLED in network.graph.outputs else None
                self._run_on(Program(device, network.graph, store))
            if speculate:
                self.speculation = Speculation(self._draft_model(network, draft or own_head))

    @staticmethod
    def load(
        model: ModelName,
        policy: str = "packed",
        ctx_size: int | None = None,
        kv_memory: int | None = None,
        kv_type: str = "f16",
        date: object = None,
        caches_on_disk: bool = False,
        memory: MemoryAccount | None = None,
        speculate: bool = True,
        draft: ModelName | None = None,
        lora: ModelName | None = None,
        lora_scale: float | None = None,
        task: str | None = None,
        device: Device | None = None,
        template: str | None = None,
        **settings: Any,
    ) -> "LoadedModel":
        """Loads a model for text, on a `device` that it shares, or else on one of its own that has
        these `settings`. They are `Settings.choose`'s.

        A process that makes one request has no use for a prompt cache in memory, and
        `caches_on_disk` instead.
        """
        start, day, is_shared = time.perf_counter(), check_date(date), device is not None
        numerics = Numerics(policy, kv_type)
        device = device or Device(Settings.choose(**settings), memory)
        if limit := checked("kv_memory", kv_memory):
            device.memory.kv_limit = limit << 20
        with DefaultFloatMode():  # A folder is converted as it is opened.
            file = open_model(model, task=task)
            adapter = open_adapter(lora, lora_scale, file)
            drafter = open_model(draft, "draft") if speculate and draft is not None else None
        loaded = LoadedModel(
            file,
            device,
            numerics,
            ctx_size,
            reads_text=True,
            date=day,
            speculate=speculate,
            draft=drafter,
            adapter=adapter,
            task=task,
            template=template,
        )
        loaded._owns_device = not is_shared
        if caches_on_disk:
            identity = file.identity, loaded.numerics.key
            loaded.prompt_cache = DiskCache(loaded.kv_layout, device.memory, identity)
        loaded.load_s = time.perf_counter() - start
        return loaded

    def on(self, device: Device) -> "LoadedModel":
        """Returns a twin that runs the same weights on another device."""
        twin = copy.copy(self)
        twin._run_on(Program(device, self.program.graph, self.program.store))
        return twin

    @property
    def program(self) -> Program:
        if self.scheduler.program is None:
            raise JModelsError("the model is closed")
        return self.scheduler.program

    def close(self) -> None:
        """Frees the weights, the file and the device, even if some stream still refers to it."""
        self.scheduler.close()
        if self._embedder:
            self._embedder.close()
        if self._owns_device:
            self.device.close()
        while self.prompt_cache.evict():
            pass
        vars(self).pop("file", None)
        self._pooled = self._embedder = None
        if self.speculation:
            self.speculation.close()
        if self._reads_text:
            self.chat_format.close()
            self.grammars.close()

    def require(self, task: str | None) -> "LoadedModel":
        require_task(self.tasks, task)
        return self

    @property
    def embedder(self) -> Embedder:
        if self._embedder is None:
            raise JModelsError("the model is closed")
        return self._embedder

    def plain_prompt(self, prompt: str | Iterable[int], special: bool = False) -> Prompt:
        if not isinstance(prompt, str):
            return Prompt(self.tokenizer.checked(prompt, self.context.size), Syntax())
        return Prompt(self.tokenizer.encode(prompt, special, ctx_size=self.context.size), Syntax())

    def logits(self, tokens: list[int], wanted: list[int]) -> Iterator[Floats]:
        """Yields the logits that follow each wanted token. The indices ascend."""
        request = Request(kv_cache.Sequence(self.kv_layout), len(tokens))
        size = self.device.settings.batch_size
        try:
            for start in range(0, len(tokens), size):
                share = wanted[bisect_left(wanted, start) : bisect_left(wanted, start + size)]
                rows = tokens[start : start + size], [at - start for at in share]
                yield from self.scheduler.run(request, Segment("prompt", request.sequence, *rows))
        finally:
            self.scheduler.release(request)

    def _draft_model(self, network: Network, file: GGUFFile | None) -> DraftModel | None:
        """A file's own draft block was not asked for, so the model runs without one that fails."""
        if not file:
            return None
        try:
            size = len(self.tokenizer.vocabulary)
            if network.shows_hidden:
                return DraftModel.of_head(file, network, self.program, size)
            return DraftModel.of_model(file, self.device, size)
        except JModelsError as error:
            if file is not self.file:
                raise type(error)(f"the draft model cannot be used: {error}") from None
            log.warning("the model's draft block is not used: %s", error)
            return None

    def _run_on(self, program: Program) -> None:
        self.speculation = None
        pooled = self._pooled
        self._embedder = Embedder(pooled, program.store, program.device) if pooled else None
        self.device, self.scheduler = program.device, Scheduler(program)
        self.prompt_cache: PromptCache = MemoryCache(self.kv_layout, self.device.memory)
