"""Files of the cache folder that are damaged, or forged with checksums that agree."""

import io
import json
import os
import warnings
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from fuzzing.mutations import mutated_bytes, mutated_json, several
from fuzzing.seeds import model_path
from jmodels_cli import JModelsError, Model
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.store.cache_folder import PACKED_HEADER_BYTES
from jmodels_cli.store.library import items
from support import assert_same_bits, invoke
from tiny import PROMPT

TOKENS = PROMPT[:260]


def prompt_cache(random, folder):
    name = random.choice(["llama", "gemma3", "qwen35", "lfm2"])
    (entry, sound, expected), is_forged = _sound_entry(name), random.random() < 0.5
    headers = [*range(200), *range(len(sound) - 700, len(sound))]
    content = (
        _forged(random, sound)
        if is_forged
        else mutated_bytes(random, sound, random.choice([headers, None]))
    )
    (folder / "prompts").mkdir()
    (folder / "prompts" / entry).write_bytes(content)
    # Only the cache's owner can forge keys and values, and nothing can tell them from real ones.
    try:
        assert _answer(name, folder) == expected or is_forged
    except JModelsError:
        assert is_forged
        raise


def packed(random, folder):
    """Whatever has become of the file, the logits are right."""
    os.environ["JMODELS_CACHE_DIR"] = str(folder)
    source = model_path(random.choice(["llama-ragged", "qwen35moe", "gpt-oss"]))

    def logits():
        with Model.load(source, threads=2) as model:
            return model.logits(TOKENS[:9])

    expected = logits()
    assert invoke("pack", source).returncode == 0
    [path] = folder.glob("packed/*.weights")
    content, step = path.read_bytes(), random.randrange(4)
    if step == 0:
        header = json.dumps(mutated_json(random, json.loads(content[:PACKED_HEADER_BYTES])))
        path.write_bytes(header.encode().ljust(PACKED_HEADER_BYTES) + content[PACKED_HEADER_BYTES:])
    elif step == 1:
        stamp = path.with_suffix(".stamp")
        stamp.write_bytes(mutated_bytes(random, stamp.read_bytes()))
    else:
        path.write_bytes(mutated_bytes(random, content, random.choice([range(300), None])))
    assert items()
    assert_same_bits(logits(), expected)


def _answer(name, folder):
    os.environ["JMODELS_CACHE_DIR"] = str(folder)
    with Model(
        LoadedModel.load(model_path(name), LoadOptions(caches_on_disk="prompts", threads=1))
    ) as model:
        return model.generate(TOKENS, max_tokens=2, logprobs=1).result().logprobs


@cache
def _sound_entry(name):
    with TemporaryDirectory() as folder:
        expected = _answer(name, folder)
        [entry] = Path(folder, "prompts").iterdir()
        return entry.name, entry.read_bytes(), expected


def _forged(random, sound):
    with ZipFile(io.BytesIO(sound)) as archive:
        members = [(name, archive.read(name)) for name in archive.namelist()]
    for _ in several(random):
        at = random.choice([1, 2, 2, random.randrange(len(members))]) % len(members)
        (name, content), other = members[at], random.choice(members)
        changed = [(name, mutated_bytes(random, content))]
        grown = [(name, content[: 1 << 16] * 99)]  # repeats compound, up to gigabytes
        members[at : at + 1] = random.choice(
            [changed, changed, [], [(name, other[1])], [other, members[at]], grown]
        )
        members = members or [other]
    forged, method = io.BytesIO(), ZIP_DEFLATED if random.random() < 0.05 else ZIP_STORED
    with warnings.catch_warnings(), ZipFile(forged, "w", method) as archive:
        warnings.simplefilter("ignore")  # of names that come twice
        for name, content in members:
            archive.writestr(name, content)
    return forged.getvalue()
