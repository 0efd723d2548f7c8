"""A model's file that changes while it is in use gives the old answer, or an error."""

import os
import shutil

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.engine.weights import Piece
from support import assert_same_bits
from tiny import PROMPT

# Each looks tokens up in a table that stays in its file.
UNTIED = ["llama3", "gemma4"]


def other_weights(path):
    content = np.fromfile(path, np.uint8)
    content[len(content) // 8 :] ^= 1
    return content.tobytes()


def overwrite(path):
    path.write_bytes(other_weights(path))


def overwrite_and_restore_the_time(path):
    about = path.stat()
    overwrite(path)
    os.utime(path, ns=(about.st_atime_ns, about.st_mtime_ns))


def truncate(path):
    os.truncate(path, 0)


def replace(path):
    path.with_name("new").write_bytes(other_weights(path))
    path.with_name("new").replace(path)


HARMLESS = {
    "replace": replace,
    "delete": lambda path: path.unlink(),
    "rename": lambda path: path.rename(path.with_name("moved")),
    "chmod": lambda path: path.chmod(0o400),
}


@pytest.fixture(params=UNTIED)
def path(tiny, tmp_path, request):
    return shutil.copy2(tiny(request.param), tmp_path / "model.gguf")


@pytest.mark.parametrize("change", [overwrite, overwrite_and_restore_the_time, truncate])
def test_other_content_is_an_error(path, change):
    with Model.load(path) as model:
        stream = model.generate(PROMPT[:9], ignore_eos=True, speculate=False)
        next(stream)
        change(path)
        for compute in stream.result, lambda: model.logits(PROMPT[:9]):
            with pytest.raises(JModelsError, match=r"^model\.gguf was changed while in use"):
                compute()


@pytest.mark.parametrize("change", HARMLESS)
def test_the_same_content_gives_the_old_answer(path, change):
    with Model.load(path) as model:
        expected = model.logits(PROMPT[:9])
        HARMLESS[change](path)
        assert_same_bits(model.logits(PROMPT[:9]), expected)


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_a_change_in_the_middle_of_loading_is_an_error(path, change, monkeypatch):
    pack, packed = Piece.pack, []

    def changing(piece, *arguments):
        packed.append(piece)
        if len(packed) == 3:
            change(path)
        return pack(piece, *arguments)

    monkeypatch.setattr(Piece, "pack", changing)
    with pytest.raises(JModelsError, match="was changed while in use"):
        Model.load(path, threads=1)
