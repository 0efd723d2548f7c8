"""Runs a few operations on one instruction set, in ragged ranges and between guards."""

import ctypes
import itertools
from weakref import WeakKeyDictionary

import numpy as np

from jmodels_cli.engine.batch import Calls, Segment
from jmodels_cli.engine.graph import Graph
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.native import CHUNK, FORMATS, KERNELS, allocate, ffi, lib, pad, padded
from jmodels_cli.engine.ops import Routes, Value
from jmodels_cli.engine.program import buffer_sizes, lower
from jmodels_cli.engine.weights import Matrix
from random_model import as_type

GUARD, POISON = 256, 0xFF  # as floats, the poison is NaN
BLOCK = np.dtype(
    [
        ("codes", "i1", 32),
        ("scale", "f"),
        ("scaled_sum", "f"),
        ("scaled_second_sum", "f"),
        ("offsets", "V20"),
    ]
)
STORE = WeakKeyDictionary()
SLOTS = lib.JM_OP_KINDS + len(FORMATS) + 1  # the operations, and then the strip kernels
SIMD = [isa for isa in KERNELS if isa != "scalar"]


def packed(name, stored, columns, per_channel=False):
    matrix = Matrix(len(stored), columns, FORMATS[name], per_channel=per_channel)
    STORE[matrix] = allocate(matrix.size)
    matrix.pack(STORE[matrix], stored)
    return matrix


def identity(size):
    return packed("F32", as_type("F32")("", np.eye(size, dtype="f"))[0].view("B"), size)


class Rig:
    def __init__(self, int8=True, int8_cache=False):
        self.graph = Graph(int8_activations=int8, int8_cache=int8_cache)
        self.inputs = {}

    def input(self, rows):
        value = self.graph.input(str(len(self.inputs)), rows.shape[1])
        self.inputs[value] = rows
        return value

    def run(self, isa, tokens, sequence=None, wanted=(), first_row=0):
        """Returns an Outcome. Inputs give their rows from `first_row` on."""
        count = len(tokens)
        values = {value for op in self.graph.ops for value in op.find(Value)}
        whole = {}
        for value in values:
            if not ("blocks" in value.forms or isinstance(value, Routes)):
                value.forms.add("floats")
            for form, size in buffer_sizes(value, count).items():
                whole[value, form] = allocate(size + 2 * GUARD)
                whole[value, form][:] = POISON
        outcome = Outcome({key: memory[GUARD:-GUARD] for key, memory in whole.items()}, count)
        for value, rows in self.inputs.items():
            outcome.padded_floats(value)[:] = [pad(row) for row in rows[first_row:][:count]]

        sequence = sequence or Sequence(self.graph.cache)
        sequence.reserve(count)
        calls = Calls(self.graph.cache, count, 1)
        call = calls.make([Segment("prompt", sequence, tokens, list(wanted))], 1)
        ops = lower(self.graph.ops, outcome.buffers, STORE)
        for index in range(len(ops)):
            op = ffi.addressof(ops, index)
            units = lib.jm_plan_op(op, call).units
            cuts = sorted({0, min(1, units), units * 2 // 3, units}, reverse=True)
            for end, first in itertools.pairwise(cuts):
                lib.jm_run_units(KERNELS[isa], op, call, first, end)
        sequence.commit(count)
        for memory in whole.values():
            assert (memory[:GUARD] == POISON).all() and (memory[-GUARD:] == POISON).all()
        return outcome

    def run_everywhere(self, tokens, **options):
        """Scalar's outcome, once every other instruction set has given the same bits."""
        expected = self.run("scalar", tokens, **options)
        for isa in SIMD:
            self.run(isa, tokens, **options).assert_same_as(expected, isa)
        return expected


class Outcome:
    def __init__(self, buffers, rows):
        self.buffers, self.rows = buffers, rows

    def padded_floats(self, value):
        return self.buffers[value, "floats"].view(np.float32).reshape(-1, padded(value.width))

    def floats(self, value):
        return self.padded_floats(value)[:, : value.width]

    def blocks(self, value, form="blocks"):
        """By row, then block."""
        per_chunk, chunks = CHUNK // 32, -(-value.width // CHUNK)
        blocks = self.buffers[value, form].view(BLOCK)[: chunks * self.rows * per_chunk]
        by_row = blocks.reshape(chunks, self.rows, per_chunk).swapaxes(0, 1).reshape(self.rows, -1)
        return by_row[:, : value.width // 32]

    def as_multiplied(self, value):
        """What a matrix product sees of the value, in float64."""
        if "blocks" not in value.forms:
            return self.floats(value).astype(np.float64)
        blocks = self.blocks(value)
        return (blocks["codes"] * blocks["scale"][..., None].astype(np.float64)).reshape(
            self.rows, -1
        )

    def assert_same_as(self, other, label):
        for value, form in self.buffers:
            if form == "routes" or (value.copies > 1 and form != "floats"):
                continue  # they show in the floats that come of them
            if form == "floats":
                pairs = [(self.padded_floats(value), other.padded_floats(value))]
            else:  # the offsets are each instruction set's own
                pairs = [
                    (self.blocks(value, form)[f], other.blocks(value, form)[f])
                    for f in BLOCK.names[:-1]
                ]
            for ours, theirs in pairs:
                assert ours.tobytes() == theirs.tobytes(), f"{label} differs from scalar in {form}"


class WeightStrip(ctypes.Structure):
    """As native/internal.h has it."""

    _fields_ = (("unused", ctypes.c_void_p * 3), ("out", ctypes.POINTER(ctypes.c_uint32 * 32)))


class StripProduct(ctypes.Structure):
    _fields_ = (
        ("strips", WeightStrip * 2),
        ("strip_count", ctypes.c_int),
        ("columns", ctypes.c_int),
        ("input", ctypes.c_void_p),
        ("tokens", ctypes.c_int),
    )


STRIP_KERNEL = ctypes.CFUNCTYPE(None, ctypes.POINTER(StripProduct))


def copy_of_table(name):
    return ffi.new("void *[]", ffi.unpack(ffi.cast("void **", KERNELS[name]), SLOTS))


def strip_slot(format_name):
    with_slots = [name for name, format in FORMATS.items() if format.packed_as == format.index]
    return lib.JM_OP_KINDS + [*with_slots, "per channel"].index(format_name)
