"""How a model is loaded. One value goes from a command or `Model.load` to wherever that happens."""

from dataclasses import dataclass, replace
from typing import Literal

from jmodels_cli.engine.device import Device, Settings
from jmodels_cli.engine.memory import MemoryAccount
from jmodels_cli.engine.weights import Numerics
from jmodels_cli.files.adapters import Adapter, open_adapter
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.overrides import NO_OVERRIDES, Overrides
from jmodels_cli.options import DEFAULT_BATCH_SIZE, checked
from jmodels_cli.store.resolving import ModelName, Purpose, open_model


@dataclass(frozen=True)
class LoadOptions:
    """The fields have the names of the commands' options. None leaves the choice to the machine
    that loads the model, which on a cluster is a worker's."""

    # These can change an answer.
    policy: str = "packed"
    kv_type: str = "f16"
    ctx_size: int | None = None
    lora: ModelName | None = None
    lora_scale: float | None = None
    template: str | None = None  # The source of a chat template, in place of the file's.
    date: str | None = None
    override_key: Overrides = NO_OVERRIDES
    mmproj: ModelName | None = None
    image_tokens: int | None = None

    # These change only speed and memory.
    isa: str | None = None
    disable_neon: bool = False
    disable_avx2: bool = False
    threads: int | None = None
    decode_threads: int | None = None
    batch_size: int = DEFAULT_BATCH_SIZE
    kv_memory: int | None = None  # In MiB.
    speculate: bool = True
    draft: ModelName | None = None
    prompt_cache: bool = True
    # A process that makes one request gains nothing from memory, and keeps "prompts" on disk.
    caches_on_disk: Literal["prompts", "preambles", None] = None
    may_download: bool = True  # The first picture may fetch a hub model's projector.

    def open(self, model: ModelName, purpose: Purpose = "run", task: str | None = None) -> GGUFFile:
        return open_model(model, purpose, task, self.override_key)

    def for_other_models(self) -> "LoadOptions":
        """Leaves out those that fit one model alone."""
        return replace(self, draft=None, lora=None, lora_scale=None, template=None, mmproj=None)

    def numerics(self) -> Numerics:
        return Numerics(self.policy, self.kv_type)

    def adapter(self, base: GGUFFile) -> Adapter | None:
        return open_adapter(self.lora, self.lora_scale, base)

    def settings(self) -> Settings:
        return Settings.choose(
            self.isa,
            self.threads,
            self.decode_threads,
            self.batch_size,
            self.disable_neon,
            self.disable_avx2,
        )

    def new_device(self, memory: MemoryAccount | None = None) -> Device:
        limit = checked("kv_memory", self.kv_memory)
        device = Device(self.settings(), memory)
        if limit:
            device.memory.kv_limit = limit << 20
        return device
