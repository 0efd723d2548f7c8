"""Work must split well on machines much larger than the ones that run these tests."""

import pytest

from jmodels_cli import Model
from jmodels_cli.engine.native import ffi, lib
from tiny import PROMPT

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
    """Units for each core, if each claim goes to the core of its team that is free first."""
    teams, everyone = lib.jm_team_count(CORES), []
    for team in range(teams):
        taken = [0] * (CORES // teams)
        left = work.units * (team + 1) // teams - work.units * team // teams
        while left:
            size = lib.jm_claim_size(work, left, len(taken))
            assert 1 <= size <= min(left, work.most)
            taken[taken.index(min(taken))] += size
            left -= size
        everyone += taken
    return everyone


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


@pytest.mark.parametrize(("threads", "decode_threads"), [(19, 19), (24, 9), (3, 17)])
def test_teams_compute_every_unit_once(tiny, threads, decode_threads):
    """Some operations have fewer units than there are teams, and most threads are never running."""
    results = []
    for options in {"threads": 1}, {"threads": threads, "decode_threads": decode_threads}:
        with Model.load(tiny("qwen35moe"), **options) as model:
            stream = model.generate(PROMPT[:40], max_tokens=10, ignore_eos=True, logprobs=1)
            results.append(stream.result().logprobs)
    assert results[0] == results[1]
