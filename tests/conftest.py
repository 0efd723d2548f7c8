import importlib.util
import os
import signal
import socket
import sys
from functools import cache
from types import SimpleNamespace

import pytest

from jmodels_cli import JModelsError
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.generation.drafters import DraftModel
from jmodels_cli.generation.pass_costs import PassCosts
from jmodels_cli.store.resolving import find_source
from jmodels_cli.system.sandbox import Sandbox
from random_model import as_type, write_model
from reference import GPT2, SMOLLM2
from support import require
from tiny import DRAFTING, TINY, mixed_types
from tiny_encoders import ENCODERS, write_encoder

collect_ignore = [] if "sme" in KERNELS and sys.platform == "linux" else ["native/test_sme.py"]
sandbox_for = cache(Sandbox)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Run the slow tests too.")


def pytest_collection_modifyitems(config, items):
    """Marks the tests in slow/, and those that need a download or torch, and leaves them out."""
    for item in items:
        is_heavy = {"smollm2_folder", "gpt2_folder", "transformers"} & {*item.fixturenames}
        if is_heavy or item.path.parent.name == "slow":
            item.add_marker("slow")
    items.sort(key=lambda item: item.path.parent.name != "slow")  # Or one core would end alone.
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--slow"):
        terminalreporter.write_line(
            "Left out, unless --slow is given: real models, torch, llama.cpp, Arm and Windows "
            "under emulation, fuzzing, Ray, the clients' packages and the browser."
        )


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(
                (
                    "JMODELS_ISA",
                    "JMODELS_KERNELS",
                    "JMODELS_PROMPT",
                    "JMODELS_API",
                    "PYTEST_ADDOPTS",
                    "PYTHONDONTWRITEBYTECODE",  # Each command would compile the package again.
                )
            ):
                patch.delenv(name)
        patch.setenv("JMODELS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        # A background job starts with Ctrl-C ignored, and would pass that on.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        yield


@pytest.fixture(autouse=True)
def shared_sandboxes(request, monkeypatch):
    """A sandbox's process takes longer to start than most tests take to run, so a quick run has one
    for each task. Under --slow, and in a test that is marked so, each model starts its own."""
    if not (request.config.getoption("--slow") or request.node.get_closest_marker("own_sandbox")):
        run = Sandbox.run
        monkeypatch.setattr(Sandbox, "run", lambda own, *given: run(sandbox_for(own._task), *given))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name, type) is the path of one of the small seeded models."""
    folder = tmp_path_factory.mktemp("tiny")

    @cache
    def make(name="llama", kind="Q8_0"):
        if name in ENCODERS:
            return write_encoder(folder / f"{name}-{kind}.gguf", name, kind)
        encode = mixed_types(bonsai="bonsai" in name) if kind == "mixed" else as_type(kind)
        return write_model(folder / f"{name}-{kind}.gguf", (TINY | DRAFTING)[name], encode)

    return make


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    from mock_hub import mock_hub  # Emulated runs would spend seconds on importing the client.

    with mock_hub(tiny(), tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def costs(monkeypatch):
    """Makes drafting depend on no clock. `row` and `step` are the costs of one more row and of a
    draft model's step, as shares of a plain pass."""
    prices = SimpleNamespace(row=0, step=0)
    rows = range(1000)
    monkeypatch.setattr(
        PassCosts, "seconds", lambda _, span: [1 + prices.row * (n - 1) for n in rows[span]]
    )
    monkeypatch.setattr(DraftModel, "step_seconds", property(lambda _: prices.step))
    return prices


def downloaded(name):
    try:
        return find_source(name)[0]
    except JModelsError as error:
        require(False, str(error))


@pytest.fixture(scope="session")
def smollm2_folder():
    return downloaded(SMOLLM2)


@pytest.fixture(scope="session")
def gpt2_folder():
    return downloaded(GPT2)


@pytest.fixture(scope="session")
def transformers():
    require(
        importlib.util.find_spec("transformers") and importlib.util.find_spec("torch"),
        "needs transformers and torch",
    )
    return importlib.import_module("transformers")


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
