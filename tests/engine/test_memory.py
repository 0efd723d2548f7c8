"""What is really free, and the account that is kept against it."""

import json
import resource

import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.engine import memory
from jmodels_cli.system.resources import free_memory
from random_model import as_type, write_model
from support import assert_refused, invoke, jmodels
from tiny import PROMPT, TINY, varied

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

    def footprint(self):
        return memory.Footprint.of(self.pages)

    def evict(self):
        return bool(self.pages and self.pages.pop(0))


def test_promises_count_once_and_caches_can_be_reclaimed(monkeypatch):
    account, shared = memory.MemoryAccount(), bytes(30)
    running, cache = Pages(shared, bytes(10)), Pages(bytes(20), shared)
    monkeypatch.setattr(memory, "HEADROOM", 0)
    monkeypatch.setattr(memory, "RESERVE", 0)
    monkeypatch.setattr(memory, "free_memory", lambda: 200 - memory.held_bytes([running, cache]))
    account.add_cache(cache)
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
        monkeypatch.setattr(memory, "free_memory", lambda: memory.RESERVE + (1 << 20))
        assert [cached_tokens(p) for p in ([5, *PROMPT], PROMPT)] == [0, 0]


@pytest.fixture
def room_for_two_pages(monkeypatch):
    """Free memory falls by what each sequence takes, as a real machine's does."""

    def free(account):
        pages = [page for holder in account.reservations for page in holder.allocations()]
        return memory.RESERVE + (1 << 20) * (len(pages) < 2)

    monkeypatch.setattr(memory.MemoryAccount, "_free", free)


def test_a_reply_that_outgrows_memory_ends_with_length(tiny, request, caplog):
    options = {"max_tokens": 300, "ignore_eos": True, "speculate": False, "prompt_cache": False}
    with Model.load(tiny()) as model:
        whole = model.generate(PROMPT[:200], **options).result()
        request.getfixturevalue("room_for_two_pages")
        for _ in range(2):
            cut = model.generate(PROMPT[:200], **options).result()
            assert (cut.finish_reason, cut.token_ids) == ("length", whole.token_ids[:57])
    assert "stopped after 57 tokens: there is no memory" in caplog.text


def test_a_prompt_that_cannot_fit_is_refused_before_it_is_computed(tiny, monkeypatch):
    monkeypatch.setattr(memory.MemoryAccount, "could_hold_weights", lambda *_: True)
    monkeypatch.setattr(memory.MemoryAccount, "obtainable", lambda _: memory.RESERVE)
    assert_refused(invoke("run", tiny(), "--raw", "hi"), "a prompt of", "--kv-type q8")


@pytest.mark.slow
def test_a_real_limit_ends_a_reply_and_not_the_process(tmp_path):
    """Each token takes 512 KiB of cache, so the reply would need 2 GiB."""
    shape = varied(TINY["llama"], {}, layers=8, heads=32, kv_heads=32, head_size=512)
    path = write_model(tmp_path / "wide.gguf", shape, as_type("Q4_0"))
    arguments = "run", path, "--raw", "hi", "--ignore-eos", "--json", "-t", 2, "-c", 4096
    done = jmodels(*arguments, limits={"RLIMIT_DATA": 450 << 20})
    assert done.returncode == 1 and "no memory for a longer context" in done.stderr, done.stderr
    result = json.loads(done.stdout)
    assert result["finish_reason"] == "length" and 100 < len(result["token_ids"]) < 900
