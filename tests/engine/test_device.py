"""The instruction set and the thread count that are chosen when nobody says."""

import platform

import pytest

from jmodels_cli import JModelsError
from jmodels_cli.engine import device
from jmodels_cli.engine.device import choose_isa
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.system.resources import apple_threads, linux_threads

OWN, OTHER = ("avx2", "neon") if platform.machine() == "x86_64" else ("neon", "avx2")
BEST = list(KERNELS)[-1]
CPU = "sys/devices/system/cpu/cpu"


def test_flags_win_over_the_environment(monkeypatch):
    assert choose_isa() == BEST
    assert choose_isa(**{f"disable_{OWN}": True}) == "scalar"
    for variable, value in (
        ("JMODELS_ISA", "scalar"),
        (f"JMODELS_KERNELS_DISABLE_{OWN.upper()}", "1"),
    ):
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            assert (choose_isa(), choose_isa("auto")) == ("scalar", BEST)


def test_the_other_architectures_flag_only_says_so(caplog):
    assert choose_isa(**{f"disable_{OTHER}": True}) == BEST
    assert f"--disable-{OTHER} changes nothing" in caplog.text


@pytest.mark.parametrize(("name", "message"), [(OTHER, "cannot run"), ("sse9", "unknown")])
def test_an_instruction_set_that_is_not_there(name, message):
    with pytest.raises(JModelsError, match=message):
        choose_isa(name)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({f"{CPU}{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
        ({f"{CPU}{n}/cpu_capacity": c for n, c in enumerate([1024, 850, 850] + [300] * 5)}, 3),
        ({"sys/devices/cpu_core/cpus": "0-3,6"}, 5),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 2),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 300000,
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            },
            3,
        ),
    ],
)
def test_default_threads(tmp_path, files, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert linux_threads(set(range(8)), tmp_path) == expected
    assert linux_threads({7}, tmp_path) == 1


@pytest.mark.parametrize(("cores", "decode"), [(2, 2), (16, 16), (64, 32)])
def test_decode_has_its_own_count(monkeypatch, cores, decode):
    monkeypatch.setattr(device, "default_threads", lambda: cores)
    assert device.Settings.choose("scalar").decode_threads == decode
    assert device.Settings.choose("scalar", threads=40).decode_threads == 40
    assert device.Settings.choose("scalar", decode_threads=1).decode_threads == 1


@pytest.mark.parametrize(
    ("tiers", "expected"),
    [
        ({"Performance": 8, "Efficiency": 4}, 8),
        ({"Super": 6, "Performance": 12}, 18),
        ({"Super": 2, "Performance": 4, "Efficiency": 6}, 6),
        ({}, 10),
    ],
)
def test_apples_cores_count_unless_they_are_the_efficiency_ones(tiers, expected):
    facts = {"hw.nperflevels": len(tiers) or "", "hw.physicalcpu": 10}
    for level, (name, count) in enumerate(tiers.items()):
        facts |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.physicalcpu": count}
    assert apple_threads(lambda name: str(facts.get(name, ""))) == expected
