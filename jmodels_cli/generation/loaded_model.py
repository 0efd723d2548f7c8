"""A model in memory, as this package's own code uses it. `Model` is its public face."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from jmodels_cli.architectures import build_network, has_draft_head, is_draft_head
from jmodels_cli.architectures.layers.network import POOLED, Network, require_task
from jmodels_cli.chat.pictures import mark
from jmodels_cli.chat.replies import Syntax
from jmodels_cli.chat.templates import ChatFormat, Context, Prompt
from jmodels_cli.engine.device import Device
from jmodels_cli.engine.memory import MemoryAccount
from jmodels_cli.engine.native import DefaultFloatMode
from jmodels_cli.engine.program import Program
from jmodels_cli.engine.sketch import Sketch
from jmodels_cli.engine.weights import Store
from jmodels_cli.errors import JModelsError, check_text
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.pictures import Picture
from jmodels_cli.generation.constraints import GrammarCompiler
from jmodels_cli.generation.disk_cache import DiskCache, ServerCache
from jmodels_cli.generation.drafters import DraftModel, check_same_vocabulary
from jmodels_cli.generation.embedding import Embedder, Pooled, TextFormat
from jmodels_cli.generation.generator import Generator
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.prompt_cache import MemoryCache, PromptCache
from jmodels_cli.generation.sampling import recommended_options
from jmodels_cli.generation.sight import Projector, Sight
from jmodels_cli.generation.speculation import Speculation
from jmodels_cli.reporting import log
from jmodels_cli.store.loading import loading
from jmodels_cli.store.resolving import ModelName, open_model
from jmodels_cli.tokenizer import Tokenizer

# The keys of stored results say "low-bits" for a file that has one of these types.
_LOW_BIT_TYPES = "IQ1_", "IQ2_", "IQ3_", "TQ", "NVFP4"


@dataclass(frozen=True)
class ModelWeights:
    """A file's tensors in memory, and the graph over them. Any device can run them."""

    file: GGUFFile
    network: Network
    store: Store

    @staticmethod
    def load(
        file: GGUFFile,
        options: LoadOptions,
        device: Device,
        task: str | None = "generate",
        needs_tokens: int = 1,
    ) -> "ModelWeights":
        """Loads them for a measurement, which takes token ids alone. Any tokenizer will do."""
        with _loading_weights(file, options, device, task, needs_tokens) as weights:
            return weights

    @property
    def numerics_key(self) -> list[str]:
        """What the logits depend on beside the file, as stored results spell it."""
        numerics = self.network.numerics
        types = (tensor.type.name for tensor in self.file.tensors.values())
        has_low_bits = any(name.startswith(_LOW_BIT_TYPES) for name in types)
        parts = [
            numerics.policy,
            numerics.rope_factors,
            "low-bits" if has_low_bits and numerics.int8_activations else None,
            numerics.adapter,
            f"kv-{numerics.kv_type}" if numerics.int8_cache else None,
            self.file.overrides.digest,
        ]
        return [part for part in parts if part]

    def program(self, device: Device) -> Program:
        return Program(device, self.network.graph, self.store)

    def embedder(self, device: Device) -> Embedder:
        return Embedder(Pooled.of(self.network, self.file.metadata), self.store, device)


@dataclass(frozen=True)
class _Parts:
    """All that holds a model's memory or its file, which closing lets go of."""

    weights: ModelWeights
    generator: Generator | None
    embedder: Embedder | None


class LoadedModel:
    """Weights, the generator and the embedder that they make, and the forms of the model's text."""

    def __init__(
        self,
        file: GGUFFile,
        options: LoadOptions,
        device: Device,
        task: str | None = None,
        name: ModelName | None = None,
    ) -> None:
        """A model that cannot do the `task` is refused before its weights are read. The file was
        opened by the `name`, which leads to its projector."""
        self.device = device
        self.load_s = 0.0
        self._owns_device = False
        draft = _open_draft(file, options)
        head = draft if draft and (draft is file or is_draft_head(draft)) else None
        if draft and not head:
            check_same_vocabulary(draft, file)
        if draft and draft is not file:
            task = "generate"
        # The tokenizer is built while other threads pack the weights.
        with _loading_weights(file, options, device, task, head=head) as weights:
            network = weights.network
            self.tasks = network.tasks
            self.context = Context(network.ctx_size)
            self.tokenizer = Tokenizer(file.metadata)
            network.check_tokenizer(self.tokenizer)
            template = options.template or (network.adapter.template if network.adapter else None)
            projector = Projector(name or file.path, file, network, options)
            self.sight = Sight(projector, device)
            self.chat_format = ChatFormat(
                file.metadata,
                self.tokenizer,
                self.context,
                options.date,
                template,
                projector.lay_out,
            )
            self.grammars = GrammarCompiler(self.tokenizer)
            self.recommended = recommended_options(file.metadata)
            self.text_format = TextFormat(file.metadata, self.tokenizer, network.ctx_size)
            program = weights.program(device) if "generate" in self.tasks else None
            embedder = weights.embedder(device) if POOLED in network.graph.outputs else None
        generator = None
        if program:
            speculation = None
            if options.speculate:
                vocabulary = self.tokenizer.vocabulary
                sketch = Sketch.of(program, len(vocabulary), vocabulary.suppressed)
                speculation = Speculation(
                    self._draft_model(weights, program, sketch, draft), sketch
                )
            generator = Generator(program, _prompt_cache(weights, options, device), speculation)
        self._parts: _Parts | None = _Parts(weights, generator, embedder)

    @staticmethod
    def load(
        model: ModelName,
        options: LoadOptions,
        task: str | None = None,
        device: Device | None = None,
        memory: MemoryAccount | None = None,
    ) -> "LoadedModel":
        """Loads a model on a `device` that it shares, or else on one of its own with `memory`."""
        start = time.perf_counter()
        options.numerics()  # A mistake in them should not cost a download.
        used = device or options.new_device(memory)
        with DefaultFloatMode():  # A folder is converted as it is opened.
            loaded = LoadedModel(options.open(model, task=task), options, used, task, model)
        loaded._owns_device = device is None
        loaded.load_s = time.perf_counter() - start
        return loaded

    def close(self) -> None:
        """Frees the weights, the file and the device, even if some stream still refers to it."""
        parts = self._parts
        self._parts = None
        if parts and parts.generator:
            parts.generator.close()
        if parts and parts.embedder:
            parts.embedder.close()
        if self._owns_device:
            self.device.close()
        self.sight.close()
        self.chat_format.close()
        self.grammars.close()

    def require(self, task: str | None) -> "LoadedModel":
        require_task(self.tasks, task)
        return self

    @property
    def weights(self) -> ModelWeights:
        return self._open_parts().weights

    @property
    def cached_bytes(self) -> int:
        """The memory of its prompt cache, which is none once it is closed."""
        generator = self._parts and self._parts.generator
        cache = generator and generator.prompt_cache
        return cache.footprint().size if isinstance(cache, MemoryCache) else 0

    @property
    def generator(self) -> Generator:
        generator = self.require("generate")._open_parts().generator
        assert generator
        return generator

    @property
    def embedder(self) -> Embedder:
        embedder = self._open_parts().embedder
        assert embedder
        return embedder

    def plain_prompt(
        self, prompt: str | Iterable[int], special: bool = False, pictures: Sequence[Picture] = ()
    ) -> Prompt:
        """Any pictures come first."""
        if pictures:
            text = check_text("a prompt with pictures", prompt)
            marked = "".join(map(mark, range(len(pictures))))
            marked += text if special else self.tokenizer.protect(text)
            tokens, placed = self.chat_format.encode_text(marked, pictures, self.context.size)
            return Prompt(tokens, Syntax(), pictures=placed)
        if not isinstance(prompt, str):
            return Prompt(self.tokenizer.checked(prompt, self.context.size), Syntax())
        return Prompt(self.tokenizer.encode(prompt, special, ctx_size=self.context.size), Syntax())

    def _open_parts(self) -> _Parts:
        if (parts := self._parts) is None:
            raise JModelsError("the model is closed")
        return parts

    def _draft_model(
        self, weights: ModelWeights, program: Program, sketch: Sketch | None, file: GGUFFile | None
    ) -> DraftModel | None:
        """A file's own draft block was not asked for, so the model runs without one that fails."""
        if not file:
            return None
        try:
            size = len(self.tokenizer.vocabulary)
            if weights.network.shows_hidden:
                return DraftModel.of_head(file, weights.network, program, size, sketch)
            return DraftModel.of_model(file, self.device, size)
        except JModelsError as error:
            if file is not weights.file:
                raise type(error)(f"the draft model cannot be used: {error}") from None
            log.warning("the model's draft block is not used: %s", error)
            return None


@contextmanager
def _loading_weights(
    file: GGUFFile,
    options: LoadOptions,
    device: Device,
    task: str | None,
    needs_tokens: int = 1,
    head: GGUFFile | None = None,
) -> Iterator[ModelWeights]:
    """Yields weights whose store is ready once the body has run."""
    with DefaultFloatMode():
        adapter = options.adapter(file)
        network = build_network(file, options.numerics(), options.ctx_size, head, adapter)
        require_task(network.tasks, task)
        if needs_tokens > network.ctx_size:
            raise JModelsError(
                f"the test needs {needs_tokens} tokens, "
                f"which does not fit a context of {network.ctx_size}"
            )
        with loading(file, network.weights, device) as store:
            yield ModelWeights(file, network, store)


def _open_draft(file: GGUFFile, options: LoadOptions) -> GGUFFile | None:
    """Returns the file of the drafter, which is the model's own if that has a draft block."""
    if not options.speculate:
        return None
    if options.draft is not None:
        return open_model(options.draft, "draft")
    return file if has_draft_head(file) else None


def _prompt_cache(
    weights: ModelWeights, options: LoadOptions, device: Device
) -> PromptCache | None:
    if not options.prompt_cache:
        return None
    layout = weights.network.graph.cache
    identity = weights.file.identity, weights.numerics_key
    if options.caches_on_disk == "prompts":
        return DiskCache(layout, device.memory, identity)
    if options.caches_on_disk == "preambles":
        return ServerCache(layout, device.memory, identity)
    return MemoryCache(layout, device.memory)
