"""What is really free, and the account that is kept against it."""

import resource

import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.engine import memory
from jmodels_cli.system.resources import free_memory
from tiny import PROMPT

MEMINFO = {"proc/meminfo": "MemFree:   1 kB\nMemAvailable:    900 kB\nSwapFree:  100 kB"}
V2 = {
    "proc/self/cgroup": "0::/",
    "sys/fs/cgroup/memory.max": 2048,
    "sys/fs/cgroup/memory.current": 1948,
}
V1 = {
    "proc/self/cgroup": "5:memory:/",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 2048,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 1948,
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, 1024000),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/memory.max": 5000}, 5000),
        ({"proc/self/cgroup": "5:memory:/x", "sys/fs/cgroup/memory/memory.limit_in_bytes": 7}, 7),
        (V2, 100),
        (V1, 100),
        (
            V2 | {"sys/fs/cgroup/memory.stat": "anon 9\nfile 80\nactive_file 20\ninactive_file 30"},
            150,
        ),
        (V1 | {"sys/fs/cgroup/memory/memory.stat": "inactive_file 9\ntotal_inactive_file 30"}, 130),
        (V2 | {"sys/fs/cgroup/memory.current": 2050}, 0),
        (V2 | {"proc/self/cgroup": "0::/a", "sys/fs/cgroup/a/memory.max": 1000}, 100),
    ],
)
def test_free_memory(tmp_path, files, expected):
    for name, content in (MEMINFO | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert free_memory(tmp_path) == expected


def test_a_model_that_will_not_fit_is_refused_with_both_figures(tiny, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 2 << 20)
    Model.load(tiny("llama3")).close()
    with pytest.raises(JModelsError, match=r"needs 4\.\d MiB of memory, and 2\.0 MiB is available"):
        Model.load(tiny("llama3"), policy="dequantize")


def test_a_limit_of_the_processs_own_counts_what_it_has_mapped(tmp_path, monkeypatch):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/status").write_text("VmSize:\t 900 kB\nVmData:\t 300 kB\n")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1000 << 10, 1000 << 10))
    assert free_memory(tmp_path) == 100 << 10


class Pages:
    def __init__(self, *pages):
        self.pages = list(pages)

    def allocations(self):
        return self.pages

    def evict(self):
        return bool(self.pages and self.pages.pop(0))


def test_promises_count_once_and_caches_can_be_reclaimed(monkeypatch):
    account, shared = memory.MemoryAccount(), bytes(30)
    running, cache = Pages(shared, bytes(10)), Pages(bytes(20), shared)
    monkeypatch.setattr(memory, "HEADROOM", 0)
    monkeypatch.setattr(memory, "free_memory", lambda: 200 - memory.held_bytes([running, cache]))
    account.caches.add(cache)
    assert account.reserve(running, 150)
    second = Pages()
    assert not account.reserve(second, 51) and account.reserve(second, 50)
    account.release(second)
    assert account.make_room(140) and len(cache.pages) == 2
    assert account.make_room(141) and cache.pages == [shared]
    with pytest.raises(JModelsError, match="the model needs"):
        account.allocate_weights(51)
    assert len(account.allocate_weights(50)) == 50


def test_the_prompt_cache_gives_way_when_memory_is_short(tiny, monkeypatch):
    def cached_tokens(prompt):
        return model.generate(prompt, max_tokens=2).result().cached_tokens

    with Model.load(tiny("qwen35")) as model:
        assert [cached_tokens(p) for p in (PROMPT, PROMPT[::-1], PROMPT)] == [0, 0, 299]
        monkeypatch.setattr(memory, "free_memory", lambda: 1 << 20)
        assert [cached_tokens(p) for p in ([5, *PROMPT], PROMPT)] == [0, 0]
