"""Work must split well on machines much larger than the ones that run these tests."""

import pytest

from jmodels_cli.engine.native import ffi, lib

CORES = 64


def plan(op, positions):
    rows = ffi.new("jm_row[]", [(0, 0, position) for position in positions])
    call = {
        "rows": rows,
        "row_count": len(rows),
        "threads": CORES,
        "partials": ffi.cast("float *", 64),
    }
    return lib.jm_plan_op(ffi.new("jm_op *", op), ffi.new("jm_call *", call))


def loads(work):
    """Units for each core, if each claim goes to the core that is free first."""
    taken, left = [0] * CORES, work.units
    while left:
        size = lib.jm_claim_size(work, left, CORES)
        assert 1 <= size <= min(left, work.most)
        taken[taken.index(min(taken))] += size
        left -= size
    return taken


def product(rows):
    return {
        "kind": lib.JM_MATMUL,
        "matmul": {"parts": [{"matrix": {"rows": rows}}], "part_count": 1},
    }


def attention(heads, kv_heads, kind=lib.JM_ATTEND):
    cache = {"heads": heads, "kv_heads": kv_heads, "value_size": 64}
    return {"kind": kind, "attend": {"cache": cache}}


ONE_ROW_ROUTES = ffi.new("jm_routes *", {"used": 8, "bucket_count": 8})


def experts(rows):
    gated = {"gate": {"matrix": {"rows": rows}}, "routes": ONE_ROW_ROUTES}
    return {"kind": lib.JM_GATED, "gated": gated}


@pytest.mark.parametrize(
    ("op", "positions"),
    [
        pytest.param(product(2048), [0], id="decode, a narrow matrix"),
        pytest.param(product(262144), [0], id="decode, the output head"),
        pytest.param(product(8192), range(256), id="prefill"),
        pytest.param(experts(768), [0], id="decode, eight experts"),
        pytest.param(attention(4, 1), [8191], id="decode, one KV head"),
        pytest.param(attention(32, 8), [1023], id="decode, eight KV heads"),
        pytest.param(attention(4, 1), range(256), id="prefill, one KV head"),
        pytest.param(attention(32, 8), range(256), id="prefill, eight KV heads"),
        pytest.param(attention(64, 8, lib.JM_MERGE), [1023], id="decode, merging pages"),
        pytest.param({"kind": lib.JM_ROUTE}, range(256), id="prefill, routing"),
    ],
)
def test_every_core_gets_an_equal_share(op, positions):
    taken = loads(plan(op, positions))
    assert min(taken) >= 1
    assert max(taken) - min(taken) <= 1
