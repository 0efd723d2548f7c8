"""The files that hold weights: GGUF, safetensors, adapters and packed files."""

import importlib.util
import json
import math
import os
import shutil
import struct
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from guided_targets import JsonTarget, Target
from jmodels_cli import JModelsError
from jmodels_cli.architectures import (
    build_draft_head,
    build_network,
    has_draft_head,
    is_draft_head,
)
from jmodels_cli.architectures.layers.unused_keys import NEUTRAL_VALUES
from jmodels_cli.files import gguf_file, safetensors
from jmodels_cli.files.adapters import PEFT_CONFIG, PEFT_WEIGHTS, open_adapter
from jmodels_cli.files.gguf_file import GGUFFile, Preview, read_header
from jmodels_cli.files.parts import ENCODER_TYPES
from jmodels_cli.store.cache_folder import PACKED_HEADER_BYTES, stamp_of
from jmodels_cli.store.convert import convert
from jmodels_cli.store.convert.importance import moments_for, read_imatrix
from jmodels_cli.store.library import items
from jmodels_cli.store.packed import PackedFile
from random_model import as_type, write_model
from raw_folder import CONFIGS, RawFolder, encoder_folder
from raw_gguf import RawGGUF
from tiny import DRAFTING, TINY
from tiny_adapters import factors
from tiny_encoders import ENCODERS, write_encoder

F32, F16, Q8_0, I8, Q1_0 = 0, 1, 8, 24, 41
MOST_FILE_BYTES = 64 << 20
ODD_FLOATS = bytes.fromhex("017c817f0100807f") + bytes(range(248))  # NaNs that signal come first.
ONES = np.ones(2048, np.float32).tobytes()


def stored_keys(keys):
    """Gives JSON's values the types that a GGUF file would, and leaves out those that have none."""
    stored = {name: _stored(value) for name, value in keys.items()}
    return {name: value for name, value in stored.items() if value is not None}


def _stored(value):
    kinds = set(map(type, value if isinstance(value, list) else [value]))
    if kinds <= {str}:
        return value
    if not kinds <= {bool, int, float}:
        return None
    with suppress(OverflowError), np.errstate(all="ignore"):
        dtype = bool if kinds == {bool} else np.float32 if float in kinds else np.int64
        return np.array(value, dtype)[()]
    return None


def is_shape(value):
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 1 << 32 for n in value)


def write_gguf(target, name, keys, shapes):
    """Writes a sound file for any keys and shapes. Its small tensors hold ones, and the others
    are a hole in the file."""
    shapes = {name: shape for name, shape in shapes.items() if is_shape(shape)}
    tensors = {}
    size = 0
    for tensor, shape in sorted(shapes.items(), key=lambda item: not item[0].startswith("rope")):
        tensors[tensor] = [shape[::-1], F32, size]
        size += math.ceil(min(math.prod(shape), MOST_FILE_BYTES) / 8) * 32
    header = RawGGUF(stored_keys(keys), tensors, b"").header()
    path = target.written(name, header + ONES)
    os.truncate(path, len(header) + min(size, MOST_FILE_BYTES))
    return path


def safetensors_bytes(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def model_keys(shape):
    keys = {f"{shape.architecture}.{key}": value for key, value in shape.own_keys().items()}
    return {"general.architecture": shape.architecture} | keys


def tiny_file(target, name):
    shapes = {tensor: list(shape) for tensor, shape in TINY[name].tensors()}
    return GGUFFile(write_gguf(target, name, model_keys(TINY[name]), shapes))


class GGUF(Target):
    """A file's bytes. A file that opens has its tensors within it. Its length picks whether it
    is read as the start of a download, and whether it is read again through a tiny window."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        shard = RawGGUF({}, {"u": [[1], F32, 0]}, bytes(4))
        shard.write(self.folder / "model-00002-of-00002.gguf")

    def seeds(self):
        keys = [
            {"general.alignment": np.uint32(32)},
            {"general.architecture": "gemma3"},
            {"split.count": np.uint16(2)},
            {"a": ["b", "cd"]},
            {"a": np.arange(3, dtype=np.int16), "b": np.float32(1)},
        ]
        tables = [{}, {"t": [[2, 2], F16, 0]}, {"t": [[128], Q1_0, 0]}]
        tables += [{"t": [[32, 1], Q8_0, 32], "u": [[2], F32, 0]}, {"t": [[4], I8, 0]}]
        tables += [{"t": [[128], code, 0]} for code in (42, 142, 143)]
        models = [RawGGUF(some, table, bytes(range(66))) for some in keys for table in tables]
        return [model.header() + model.data + bytes(at % 9) for at, model in enumerate(models)]

    def dictionary(self):
        words = super().dictionary()
        numbers = [struct.pack("<I", number) for number in (*range(43), 142, 143, 1 << 16, 1 << 31)]
        return words + numbers + [struct.pack("<Q", len(word)) + word for word in words]

    def run(self, data):
        path = self.written("model-00001-of-00002.gguf", data)
        if len(data) % 8 == 1:  # It is the start of a download.
            if header := read_header(path, 1 << 20, "name"):
                for tensor in Preview(path, [header]).tensors.values():
                    assert tensor.rows.nbytes <= 1 << 20
            return
        file = GGUFFile(path)
        assert sum(tensor.rows.nbytes for tensor in file.tensors.values()) <= file.size
        for tensor in file.tensors.values():
            assert tensor.dequantize().size == math.prod(tensor.shape)
        if len(data) % 8 == 2:
            keys = file.stored_keys()
            assert all(value in data for value in keys.values())
            with patch.object(gguf_file, "WINDOW_BYTES", 11):
                assert file.stored_keys() == keys


class Architectures(JsonTarget):
    """A model's keys and shapes, from which its graph is built."""

    most_bytes = 12_000

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._gemma4 = tiny_file(self, "gemma4")

    def examples(self):
        for name, shape in (TINY | DRAFTING).items():
            if name != "gemma3-deep":
                yield {"keys": model_keys(shape), "shapes": dict(shape.tensors())}
        files = [write_encoder(self.folder / name, name) for name in ENCODERS]
        files.append(write_model(self.folder / "bonsai", TINY["bonsai"], as_type("F16")))
        for raw in map(RawGGUF.read, files):
            kept = {k: v for k, v in raw.keys.items() if np.size(v) < 9 or "prism" in k}
            keys = {k: np.array(v).tolist() for k, v in kept.items()}
            yield {"keys": keys, "shapes": {n: entry[0][::-1] for n, entry in raw.tensors.items()}}
        # These are as Ollama writes them.
        keys = {"tokenizer.ggml.tokens": ["a"], "tokenizer.ggml.scores": [0.0]}
        keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.merges": ["a a"]}
        keys |= {"gemma3.context_length": 1 << 17, "gemma3.rope.local.freq_base": 1e4}
        for name in "gemma3", "gemma4", "lfm2":
            shapes = dict(TINY[name].tensors()) | {"v.blk.0.ssm_dt": [1]}
            shapes["output_norm.weight"] = shapes.pop("token_embd_norm.weight", [64])
            yield {"keys": model_keys(TINY[name]) | keys, "shapes": shapes}

    def check(self, keys, shapes):
        # A name from the parser's source is one of the architecture's keys, less its prefix.
        prefix = f"{keys.get('general.architecture')}."
        known = {*self.words, *NEUTRAL_VALUES} - {"general.architecture"}
        keys = {prefix * (name in known) + name: value for name, value in keys.items()}
        file = GGUFFile(write_gguf(self, "model", keys, shapes))
        if is_draft_head(file):
            build_draft_head(file, build_network(self._gemma4, head=file))
        elif has_draft_head(file):
            build_draft_head(file, build_network(file, head=file))
        else:
            build_network(file)


class ImportanceMatrices(Target):
    """A file's bytes, in either format. One that is read gives guides that C can take."""

    def seeds(self):
        name = "blk.0.attn_q.weight"
        tensors = {f"{name}.in_sum2": [[2, 2], F32, 0], f"{name}.counts": [[1, 2], F32, 32]}
        entry = struct.pack(f"<ii{len(name)}sii", 1, len(name), name.encode(), 1, 4)
        return [RawGGUF({}, tensors, b"").header() + ONES[:40], entry + ONES[:16]]

    def run(self, data):
        known = read_imatrix(self.written("imatrix", data))
        if moments := moments_for("blk.0.attn_qkv.weight", (2, 1, 2), known):
            importance = moments.guide(1).importance
            assert (
                importance.shape == (256,)
                and np.isfinite(importance).all()
                and importance.min() > 0
            )


class Safetensors(JsonTarget):
    """A file's header, and how many bytes its length and its data are off. If the format's own
    library is installed, whatever it reads is read the same."""

    most_bytes = 600
    library = importlib.util.find_spec("safetensors") and importlib.import_module("safetensors")

    def examples(self):
        matrix = {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]}
        vector = {"dtype": "F32", "shape": [2], "data_offsets": [12, 20]}
        empty = {"dtype": "F16", "shape": [0], "data_offsets": [12, 12]}
        yield {"header": {"a": matrix}, "sizes": [0, 12]}
        yield {"header": {"b": vector, "a": matrix, "c": empty}, "sizes": [0, 20]}
        yield {"header": {"__metadata__": {"format": "pt"}, "a": matrix}, "sizes": [0, 12]}

    def check(self, header, sizes):
        error, size = sizes if is_shape(sizes) and len(sizes) == 2 else (0, 20)
        data = safetensors_bytes(header, ODD_FLOATS[:size])
        data = (int.from_bytes(data[:8], "little") ^ error).to_bytes(8, "little") + data[8:]
        expected = self._as_the_library_reads(data)
        try:
            tensors = safetensors.read_file(self.written("model.safetensors", data))
        except JModelsError as refusal:
            assert expected is None, refusal
            raise
        found = {t.name: (t.dtype, list(t.shape), t.data[:].tobytes()) for t in tensors}
        assert expected in (None, found)
        assert sum(len(tensor.data) for tensor in tensors) <= len(data)
        for tensor in tensors:
            tensor.check()
            for view in tensor, replace(tensor, shape=tensor.shape[::-1], by_column=True):
                if len(view.shape) == 2 or not view.by_column:
                    assert view.floats(np.arange(view.shape[0])).shape == view.shape

    def _as_the_library_reads(self, data):
        if self.library:
            with suppress(self.library.SafetensorError):
                tensors = self.library.deserialize(data)
                return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in tensors}
        return None


class Folders(JsonTarget):
    """The JSON files of a model as transformers saves it, which is then converted."""

    most_bytes = 16_000

    def examples(self):
        folders = [RawFolder.make(kind) for kind in CONFIGS]
        folders += [encoder_folder(kind, ranks) for kind in ENCODER_TYPES for ranks in (0, 1)]
        prompts = {"prompts": {"query": "a"}, "default_prompt_name": "query", "truncate_dim": 8}
        folders[-2].files["config_sentence_transformers.json"] = prompts
        return [folder.files for folder in folders]

    def check(self, **files):
        saved = self.folder / "saved"
        shutil.rmtree(saved, ignore_errors=True)
        (self.folder / "out").unlink(missing_ok=True)
        RawFolder(files, bytes(48 << 10)).write(saved)
        convert(saved, self.folder / "out", "Q8_0", "name")


class Adapters(JsonTarget):
    """An adapter's keys and shapes as a GGUF file, or its config and shapes as PEFT's folder."""

    most_bytes = 1200
    MODULES = (
        ("llama", "model.layers.0.self_attn.k_proj", 64, 32),
        ("llama", "model.embed_tokens", 331, 64),
        ("gemma3", "model.language_model.layers.1.mlp.up_proj", 64, 96),
        ("granitehybrid", "model.layers.0.shared_mlp.input_linear", 64, 128),
        ("nemotron_h", "model.layers.2.mixer.q_proj", 64, 128),
        ("qwen35", "model.layers.0.linear_attn.in_proj_qkv", 64, 320),
        ("qwen35", "model.layers.0.linear_attn.out_proj", 192, 64),
    )
    PATTERNS = r"layers\.\d{1,2}\..*", "(k|v)+_proj", "(?i:K)_[a-z]{4}", "((.{999}){999})+", "(?1)"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        names = {"mixtral", *(module[0] for module in self.MODULES)}
        self._bases = {name: tiny_file(self, name) for name in names}
        (self.folder / "peft").mkdir()
        self.words += self.PATTERNS

    def examples(self):
        config = {"peft_type": "LORA", "lora_alpha": 4, "alpha_pattern": {"k_pro.": 2}}
        for base, module, columns, rows in self.MODULES:
            form = "lora_embedding_{}" if "embed" in module else "lora_{}.weight"
            shapes = {"A": [2, columns], "B": [rows, 2]}
            shapes = {f"base_model.model.{module}.{form.format(f)}": s for f, s in shapes.items()}
            yield {"base": base, "config": config, "shapes": shapes}
        for pattern in self.PATTERNS:
            yield {"base": base, "config": {"alpha_pattern": {pattern: 2}}, "shapes": shapes}
        for base, stem in ("llama", "blk.0.attn_q."), ("mixtral", "blk.1.ffn_up_exps."):
            keys = {"general.architecture": "llama", "general.type": "adapter"}
            keys |= {"adapter.type": "lora", "adapter.lora.alpha": 6.0}
            shapes = {n: f.shape for n, f in factors(TINY[base]).items() if n.startswith(stem)}
            yield {"base": base, "keys": keys, "shapes": shapes}

    def check(self, base, shapes, config=None, keys=None):
        base = self._bases.get(base, self._bases["llama"])
        if config is None:
            path = write_gguf(self, "adapter", keys, shapes)
        else:
            path = self._write_peft(config, shapes)
        adapter = open_adapter(path, None, base)
        assert adapter.digest
        assert all(map(math.isfinite, adapter.scales.values()))
        assert len(adapter.tensors) == 2 * len(adapter.scales)
        if self.one_in(8):
            build_network(base, adapter=adapter)

    def _write_peft(self, config, shapes):
        header = {}
        size = 0
        for name, shape in shapes.items():
            end = size + 4 * (min(math.prod(shape), 1 << 14) if is_shape(shape) else 1)
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [size, end]}
            size = end
        self.written(f"peft/{PEFT_CONFIG}", json.dumps(config).encode())
        return self.written(f"peft/{PEFT_WEIGHTS}", safetensors_bytes(header, bytes(size))).parent


class Packed(JsonTarget):
    """A packed file's header, its stamp, and the places where its bytes are changed or cut off.
    A file that is taken for sound has the sound one's matrices."""

    most_bytes = 1000

    def __init__(self, *arguments):
        super().__init__(*arguments)
        shape = replace(TINY["llama"], layers=1)
        file = GGUFFile(write_model(self.folder / "model", shape, as_type("Q4_0")))
        self._packed = PackedFile(file, build_network(file).weights, 1)
        self._sound = self._written_anew()
        self._header = json.loads(self._sound[:PACKED_HEADER_BYTES])
        self._stamp = stamp_of(self._packed.path).read_text()

    def examples(self):
        """The sound header holds a temporary path, so "sound" stands for each of its values."""
        header = dict.fromkeys(self._header, "sound")
        yield {"header": header, "damage": {"stamp": "sound", "flips": [], "size": 0}}
        yield {"header": header, "damage": {"stamp": "[[1]]", "flips": [3, 70_000], "size": 0}}

    def check(self, header, damage):
        header = {k: self._header.get(k) if v == "sound" else v for k, v in header.items()}
        data = bytearray(json.dumps(header).encode().ljust(PACKED_HEADER_BYTES))
        data += self._sound[PACKED_HEADER_BYTES:]
        for place in damage["flips"] if is_shape(damage.get("flips")) else ():
            data[place % len(data)] ^= 1 << place % 7
        if is_shape([size := damage.get("size")]) and size:
            data = data.ljust(len(data) + 64)[: size % (len(data) + 64)]
        stamp = str(damage.get("stamp")).replace("sound", self._stamp)
        self.written(stamp_of(self._packed.path), stamp.encode(errors="ignore"))
        self.written(self._packed.path, data)
        if self.one_in(8):
            items()
        if opened := self._packed.open():
            opened.check()
            assert self._packed.open()  # This time it has a stamp.
            assert data[PACKED_HEADER_BYTES:] == self._sound[PACKED_HEADER_BYTES:]
        else:
            assert data != self._sound
            if self.one_in(16):
                assert self._written_anew() == self._sound

    def _written_anew(self):
        self._packed.check_space()
        self._packed.write()
        return self._packed.path.read_bytes()
