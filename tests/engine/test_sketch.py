"""The 2-bit copy of a head finds the best tokens, and whatever logits it gives are the head's."""

from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from jmodels_cli.engine import sketch as sketch_module
from jmodels_cli.engine.batch import Segment
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.memory import HEADROOM, MemoryAccount
from jmodels_cli.engine.native import FORMATS, KERNELS
from jmodels_cli.engine.program import HEAD_INPUT
from jmodels_cli.engine.sketch import Sketch
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from random_model import as_type, random_blocks, write_model
from support import assert_same_bits
from tiny import PROMPT, TINY, VOCABULARY

# A row of 288 columns ends in part of a chunk.
WIDE = replace(TINY["llama"], layers=1, width=288, vocabulary=4099)


@pytest.fixture(autouse=True)
def any_head(monkeypatch):
    monkeypatch.setattr(sketch_module, "LEAST_HEAD_BYTES", 0)


@contextmanager
def sketched(path, size=VOCABULARY, suppressed=(), **options):
    """Yields a sketch, and the inputs and logits of its head for 16 tokens."""
    with closing(LoadedModel.load(path, LoadOptions(threads=2, **options))) as model:
        program = model.generator.program
        sequence = Sequence(program.graph.cache)
        sequence.reserve(16)
        segment = Segment("prompt", sequence, PROMPT[:16], list(range(16)))
        inputs = program.run([replace(segment, needs_logits=False)])[HEAD_INPUT]
        sketch = Sketch.of(program, size, suppressed)
        assert sketch.make()
        yield sketch, inputs, program.run([segment])["logits"]


@pytest.mark.parametrize("isa", KERNELS)
@pytest.mark.parametrize(
    ("name", "kind", "policy"),
    [
        ("llama", "Q8_0", "packed"),
        ("llama", "Q8_0", "per-channel"),
        ("llama", "Q4_0", "precise"),
        ("llama", "F16", "packed"),
        ("gemma2", "Q5_0", "packed"),  # Its logits have a soft cap.
        ("granite", "BF16", "packed"),  # Its logits have a scale.
        ("llama", "Q8_0", "dequantize"),
    ],
)
def test_shortlists_and_confirmations_have_the_bits_of_the_head(tiny, name, kind, policy, isa):
    with sketched(tiny(name, kind), policy=policy, isa=isa) as (sketch, inputs, logits):
        for rows in 1, 3, 16:
            assert_same_bits(sketch.logits(list(inputs[:rows])), logits[:rows])
        hits = 0
        for x, row in zip(inputs, logits, strict=True):
            found = sketch.shortlist(x, 5)
            assert 64 < len(found.tokens) <= 96 and found.tokens.max() < VOCABULARY
            assert_same_bits(found.logits, row[found.tokens])
            hits += row.argmax() in found.tokens
        assert hits >= 14  # Chance would give 4.


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
def test_a_head_in_superblocks(tmp_path, kind):
    def encode(name, values):
        return (random_blocks(kind) if len(values) == VOCABULARY else as_type("Q8_0"))(name, values)

    path = write_model(tmp_path / "a.gguf", replace(WIDE, width=512, vocabulary=VOCABULARY), encode)
    with sketched(path) as (sketch, inputs, logits):
        assert sketch.matrix.format == FORMATS[kind]
        for x, row in zip(inputs, logits, strict=True):
            found = sketch.shortlist(x, 8)
            assert_same_bits(found.logits, row[found.tokens])
            assert row.argmax() in found.tokens


def test_an_offset_or_a_scale_in_a_column_does_not_hide_the_best_tokens(tmp_path):
    def skew(_, tensors):
        random = np.random.default_rng(0)
        for name in {"token_embd.weight", "output.weight"} & tensors.keys():
            weights = tensors[name]
            offsets = 5 * weights.std() * random.standard_normal(weights.shape[1])
            scales = random.lognormal(0, 1, weights.shape[1])
            tensors[name] = ((weights + offsets) * scales).astype(np.float32)

    path = write_model(tmp_path / "a.gguf", WIDE, as_type("F16"), skew)
    chosen = []
    for isa in KERNELS:
        with sketched(path, WIDE.vocabulary, isa=isa) as (sketch, inputs, logits):
            chosen.append([sketch.shortlist(x, 16).tokens.tolist() for x in inputs])
    assert all(row.argmax() in tokens for row, tokens in zip(logits, chosen[0], strict=True))
    assert all(tokens == chosen[0] for tokens in chosen)


def test_a_shortlist_keeps_to_what_is_allowed(tiny):
    with sketched(tiny(), size=300, suppressed=[7, 299]) as (sketch, [x, *_], logits):
        assert sketch.shortlist(x, 100).tokens.tolist() == [*range(7), *range(8, 299)]
        allowed = np.isin(np.arange(VOCABULARY), [7, 20, 150, 151, 310])
        assert sketch.shortlist(x, 2, allowed).tokens.tolist() == [20, 150, 151]
        assert sketch.shortlist(x, 2, np.zeros(VOCABULARY, bool)) is None
        worst = int(logits[0, 16:288].reshape(-1, 16).max(axis=1).argmin() + 1) * 16
        assert worst not in sketch.shortlist(x, 2).tokens
        assert worst in sketch.shortlist(x, 2, favoured=[worst, 10**6]).tokens


def test_the_copy_is_small_and_gives_way_to_requests(tiny, monkeypatch):
    with sketched(tiny()) as (sketch, [x, *_], _):
        assert 0 < sketch.footprint().size <= sketch.matrix.size / 3
        monkeypatch.setattr(MemoryAccount, "_free", lambda _: HEADROOM)
        sketch._head.device.memory.make_room(1)
        assert not sketch.footprint().size and sketch.shortlist(x, 2) is None
        assert not sketch.make()
        monkeypatch.undo()
        assert sketch.make() and sketch.shortlist(x, 2)
