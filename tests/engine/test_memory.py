import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.engine import memory
from jmodels_cli.system.resources import free_memory

MEMINFO = {"proc/meminfo": "MemFree:   1 kB\nMemAvailable:    900 kB\nSwapFree:  100 kB"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, 1024000),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/memory.max": 5000}, 5000),
        ({"proc/self/cgroup": "5:memory:/x", "sys/fs/cgroup/memory/memory.limit_in_bytes": 7}, 7),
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
