"""Safetensors models that lie, in their weights' header or in the JSON files beside it."""

from fuzzing.mutations import mutated_bytes, mutated_json, several
from jmodels_cli import Model
from jmodels_cli.options import CONVERT_TYPES
from jmodels_cli.store.convert import convert
from raw_folder import CONFIGS, WEIGHTS, RawFolder


def safetensors(random, folder):
    model = RawFolder.make(random.choice(list(CONFIGS)))
    names = [*model.files, *["config.json", "tokenizer.json", WEIGHTS] * 2]
    as_bytes = random.random() < 0.15
    for _ in () if as_bytes else several(random):
        name = random.choice(names)
        model.files[name] = mutated_json(random, model.files[name])
    source = model.write(folder / "source")
    if as_bytes:
        path = source / random.choice([*names, *[WEIGHTS] * 9])
        path.write_bytes(mutated_bytes(random, path.read_bytes(), random.choice([range(60), None])))
    try:
        convert(source, folder / "out.gguf", random.choice(CONVERT_TYPES), "name")
    finally:
        assert {path.name for path in folder.iterdir()} <= {"source", "out.gguf"}
    with Model.load(folder / "out.gguf", threads=1) as loaded:
        loaded.generate("the rain", max_tokens=2).result()
