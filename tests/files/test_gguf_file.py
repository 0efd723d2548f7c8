import shutil
import struct

import numpy as np
import pytest
from gguf import GGUFReader

from jmodels_cli import JModelsError, Model
from jmodels_cli.files import gguf_file
from jmodels_cli.files.gguf_file import BulkReader, GGUFFile
from support import assert_same_bits, llama_cpp


@pytest.mark.parametrize("name", ["llama3", "gemma3"])
@pytest.mark.parametrize("window", [1, 13, 1000, gguf_file.WINDOW_BYTES])
def test_the_bulk_reader_equals_the_stock_one(tiny, monkeypatch, name, window):
    monkeypatch.setattr(gguf_file, "WINDOW_BYTES", window)
    path = tiny(name, "mixed")
    stock, bulk = GGUFReader(path), BulkReader(path)
    values = bulk.values()
    assert list(values) == list(stock.fields)
    for key, value in values.items():
        if isinstance(value, list):
            value = [item.decode() for item in value]
        np.testing.assert_array_equal(value, stock.fields[key].contents())
    for ours, theirs in zip(bulk.found, stock.tensors, strict=True):
        assert (ours.name, ours.type) == (theirs.name, theirs.tensor_type)
        assert ours.shape == tuple(reversed(theirs.shape))
        assert ours.rows[:].tobytes() == theirs.data.tobytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"tjgg\x03\0\0\0", "old GGML"),
        (b'\x08\0\0\0\0\0\0\0{"a": 1}', "safetensors"),
        (b"\x89PNG\r\n", "not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "limit"),
    ],
)
def test_a_foreign_file_is_named_as_such(tmp_path, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(JModelsError, match=message):
        GGUFFile(tmp_path / "model.gguf")


def test_a_file_cut_off_anywhere(tiny, tmp_path):
    data = tiny().read_bytes()
    for size in [*range(4, 120, 5), *range(120, len(data), 1009), len(data) - 40]:
        (tmp_path / "cut").write_bytes(data[:size])
        with pytest.raises(JModelsError, match="cut off"):
            GGUFFile(tmp_path / "cut")


def test_version_2(tiny, tmp_path):
    (tmp_path / "v2").write_bytes(b"GGUF\x02" + tiny().read_bytes()[5:])
    with Model.load(tmp_path / "v2") as old, Model.load(tiny()) as new:
        assert_same_bits(old.logits([5, 6]), new.logits([5, 6]))


def test_any_shard_loads_the_set(tiny, tmp_path):
    llama_cpp("llama-gguf-split", "--split-max-tensors", 8, tiny(), tmp_path / "m")
    first, _, last = sorted(tmp_path.iterdir())
    with Model.load(last) as split, Model.load(tiny()) as whole:
        assert_same_bits(split.logits([5, 6]), whole.logits([5, 6]))
    first.unlink()
    with pytest.raises(JModelsError, match=f"{first.name} is missing"):
        Model.load(last)


def test_a_files_name_tells_neither_its_format_nor_its_types(tiny, tmp_path):
    path = shutil.copy(tiny("llama3", "mixed"), tmp_path / "model-Q4_0.bin")
    with Model.load(path) as renamed, Model.load(tiny("llama3", "mixed")) as original:
        assert_same_bits(renamed.logits([5, 6]), original.logits([5, 6]))
    assert {"IQ4_XS", "IQ3_S"} <= {tensor.type.name for tensor in GGUFFile(path).tensors.values()}
