"""The commands, options, JSON keys, routes and Python names of every release all still work.

More may be added, so each test asks only that what was released is among what there is.
"""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import jmodels_cli
from jmodels_cli import Model
from jmodels_cli.commands import main
from serving import serving
from support import jmodels

RELEASED = json.loads((Path(__file__).parent / "data" / "interface.json").read_text())
MESSAGES = [{"role": "user", "content": "rain"}]
BODIES = {
    "/health": None,
    "/v1/models": None,
    "/v1/models/any": None,
    "/v1/completions": {"prompt": "a", "max_tokens": 2, "logprobs": 0, "ignore_eos": True},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 2, "logprobs": True, "seed": 1},
    "/absent": None,
}


def spellings(command):
    """Lists an option's flags with whether each takes a value, and the arguments in order."""
    return [
        f"{position}: {parameter.nargs}"
        if parameter.param_type_name == "argument"
        else flag + " VALUE" * (not parameter.is_flag)
        for position, parameter in enumerate(command.params)
        for flag in parameter.opts + parameter.secondary_opts
    ]


def keys(value, prefix=""):
    """Lists the path of every key within some JSON."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, prefix)}
    if not isinstance(value, dict) or prefix == "choices.logprobs.top_logprobs.":
        return set()
    return {
        k for key, item in value.items() for k in (prefix + key, *keys(item, f"{prefix}{key}."))
    }


def printed(path):
    text = "the rain " * 40
    commands = {
        "run": ["run", path, "-p", text, "-n", 2, "--json"],
        "list": ["list", "--json"],
        "bench": ["bench", path, "-p", 2, "-n", 0, "-r", 1, "-o", "json", "--profile"],
        "verify": ["verify", path, "--json"],
        "perplexity": ["perplexity", path, "-c", 8, "--against", "precise", "--json"],
        "info": ["info", path, "--json"],
    }
    return {
        name: json.loads(jmodels(*arguments, stdin=text.encode()).stdout)
        for name, arguments in commands.items()
    }


def responses(path):
    with serving(path) as server:
        answers = {route: server.ask(route, body) for route, body in BODIES.items()}
    return {route: [str(status), *sorted(keys(body))] for route, (status, body) in answers.items()}


def python_names():
    names = set(jmodels_cli.__all__)
    names |= {f"Result.{field.name}" for field in dataclasses.fields(jmodels_cli.Result)}
    for owner in Model, jmodels_cli.Stream, jmodels_cli.Result:
        for name, member in inspect.getmembers(owner):
            if not name.startswith("_") or name in ("__enter__", "__iter__", "__next__"):
                names.add(f"{owner.__name__}.{name}")
            if not name.startswith("_") and inspect.isroutine(member):
                parameters = inspect.signature(member).parameters.values()
                names |= {f"{owner.__name__}.{name}({p.name}: {p.kind.name})" for p in parameters}
    return names


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_commands_and_options(name):
    found = spellings(main.commands[name])
    found += [each.replace(": -1", ": 1") for each in found]  # Any number includes one.
    assert set(RELEASED["commands"][name]) <= set(found)
    assert CliRunner().invoke(main, [name, "-h"]).exit_code == 0


def test_json_keys_and_the_hash_that_verify_prints(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path))
    outputs = printed(tiny())
    for name, released in RELEASED["json"].items():
        assert set(released) <= keys(outputs[name]), name
    assert outputs["verify"]["logits_sha256"] == RELEASED["verify"]


def test_routes_with_their_statuses_and_keys(tiny):
    for route, found in responses(tiny()).items():
        assert set(RELEASED["routes"][route]) <= set(found), route


def test_python_names():
    assert set(RELEASED["python"]) <= python_names()


def test_python_options(tiny):
    with Model.load(tiny()) as model:
        result = model.chat(MESSAGES, tools=None, think=None, **RELEASED["options"]).result()
    assert (len(result.token_ids), result.seed, result.finish_reason) == (2, 3, "length")
