"""The path of one token, which docs/architecture.md gives as a tour."""

import re
import traceback
from pathlib import Path
from types import SimpleNamespace

from click.testing import CliRunner

from jmodels_cli.commands import main
from jmodels_cli.engine import device
from jmodels_cli.engine.native import lib
from support import PROJECT


def test_a_token_of_run_takes_the_frames_of_the_tour(tiny, monkeypatch):
    stacks = []

    def forward(*arguments):
        frames = [(Path(f.filename), f.name) for f in traceback.extract_stack()[:-1]]
        ours = [(path, name) for path, name in frames if "jmodels_cli" in path.parts]
        stacks.append([f"{path.parent.name}/{path.name} {name}" for path, name in ours])
        return lib.jm_forward(*arguments)

    monkeypatch.setattr(device, "lib", SimpleNamespace(**vars(lib) | {"jm_forward": forward}))
    arguments = ["run", str(tiny()), "-p", "hi", "-n", "3", "--ignore-eos"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    page = (PROJECT / "docs" / "architecture.md").read_text("utf-8")
    tour = re.findall(r"(?m)^\d\. `(?:\w+\.)?(\w+)` in `(\S+\.py)`", page)
    from_run = stacks[-1][stacks[-1].index("commands/run.py run") :]
    assert from_run == [f"{file} {name}" for name, file in tour] and tour
