"""LoRA adapters that lie, as GGUF files and as PEFT's folders."""

from fuzzing.gguf_files import mutate_key, mutate_tensor
from fuzzing.mutations import mutated_json, several
from fuzzing.seeds import NAMES, model_path
from jmodels_cli import Model
from jmodels_cli.options import POLICIES
from jmodels_cli.store.convert import convert
from raw_folder import RawFolder, peft_adapter
from raw_gguf import RawGGUF
from tiny_adapters import write_adapter


def adapters(random, folder):
    base, adapter = (_peft if random.random() < 0.3 else _gguf)(random, folder)
    options = {"policy": random.choice(POLICIES), "lora_scale": random.choice([None, -2, 1000])}
    with Model.load(base, lora=adapter, threads=2, **options) as loaded:
        loaded.generate([5] * random.choice([1, 14]), max_tokens=2).result()


def _gguf(random, folder):
    name = random.choice(NAMES)
    adapter = RawGGUF.read(write_adapter(folder / "sound", name))
    for _ in several(random) if random.random() < 0.8 else ():
        if random.random() < 0.3:
            mutate_key(random, adapter.keys, random.choice([*adapter.keys, "adapter.lora.alpha"]))
        else:
            mutate_tensor(random, adapter)
    other = random.choice(NAMES) if random.random() < 0.1 else name
    return model_path(other), adapter.write(folder / "adapter")


def _peft(random, folder):
    convert(RawFolder.make().write(folder / "source"), folder / "base", "Q8_0", "name")
    adapter = peft_adapter()
    for _ in several(random):
        name = random.choice(list(adapter.files))
        adapter.files[name] = mutated_json(random, adapter.files[name])
    return folder / "base", adapter.write(folder / "adapter")
