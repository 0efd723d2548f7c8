"""An unknown key of the arithmetic is refused, so every key of a published file must be known."""

import re
from pathlib import Path

import pytest

from jmodels_cli import Model
from tiny import TINY
from tiny_encoders import ENCODERS

TEXT = Path(__file__).with_name("published_keys.txt").read_text()
KEYS = {
    name: keys.split()
    for names, keys in re.findall(r"^([^#\n]+):\n((?:.+\n)+)", TEXT, re.MULTILINE)
    for name in names.split()
}


@pytest.mark.parametrize("name", KEYS)
def test_it_loads_with_no_notice(tiny, caplog, name):
    shape = (TINY | ENCODERS)[name]
    lacking = [key for key in KEYS[name] if key.partition("=")[0] not in shape.own_keys()]
    assert all("=" in key for key in lacking)
    Model.load(
        tiny(name, "F32"), override_key=[f"{shape.architecture}.{key}" for key in lacking]
    ).close()
    assert not caplog.text
