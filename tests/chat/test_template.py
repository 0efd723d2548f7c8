"""A template cannot run code, go on for ever or fill memory."""

import signal
import sys
import threading

import pytest

from jmodels_cli.system import sandbox as process
from jmodels_cli.system.sandbox import Sandbox, SandboxError

FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = (
    "{{% set n = namespace(x={}) %}}{{% for _ in range(60) %}}{{% set n.x = {} %}}{{% endfor %}}"
)


def render(source, sandbox=None, **variables):
    return (sandbox or Sandbox("templates")).run(source, variables, None)["text"]


def test_the_tags_and_helpers_of_transformers():
    source = (
        "{% for x in xs %}\n  {% if loop.index > 1 %}{% break %}{% endif %}\n"
        "{% generation %}{{ x | tojson }}{% endgeneration %}{% endfor %}{{ strftime_now('%%') }}"
    )
    assert render(source, xs=[{"b": "<é>", "a": 1}, 2]) == '{"b": "<é>", "a": 1}%'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% if %}", "Expected an expression"),
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ strftime_now.__globals__.sys }}", "unsafe"),
        ("{{ '{0.__globals__[sys]}'.format(raise_exception) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 999999 }}", "wrote more than"),
    ],
)
def test_a_bad_template_is_refused(source, message):
    with pytest.raises(SandboxError, match=message):
        render(source)


@pytest.mark.parametrize(
    "source",
    [FOR_EVER, "{{ 7 ** (10 ** 8) }}", "{{ 7 ** n }}"],
    ids=["loops", "one step, as it compiles", "one step"],
)
def test_time_is_limited(monkeypatch, source):
    monkeypatch.setattr(process, "MAX_SECONDS", 0.3)
    with pytest.raises(SandboxError, match="seconds"):
        render(source, n=10**8)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
@pytest.mark.parametrize(
    "source",
    [
        "{% set x = 'a' * 2 ** 30 %}",
        "{% set x = 'a'.center(2 ** 30) %}",
        "{% set x = '%1000000000d' % 1 %}",
        "{% set x = [[1]] | tojson(indent=2 ** 30) %}",
        DOUBLING.format("'ab'", "n.x ~ n.x"),
    ],
)
def test_memory_is_limited(source):
    with pytest.raises(SandboxError, match="took more than 512 MiB"):
        render(source)


def test_a_long_conversation_is_within_the_limits():
    text = "é" * (1 << 21)
    assert render("{{ x }}{{ x | trim }}", x=text) == text * 2


def test_a_render_that_was_stopped_leaves_no_answer_for_the_next(monkeypatch):
    source, sandbox = f"{{% if slow %}}{FOR_EVER}{{% endif %}}{{{{ x }}}}", Sandbox("templates")
    assert render(source, sandbox, x=1) == "1"
    interrupt = threading.main_thread().ident, signal.SIGINT
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, interrupt).start()
        render(source, sandbox, x=2, slow=True)
    assert render(source, sandbox, x=3) == "3"
    with monkeypatch.context() as patch, pytest.raises(SandboxError, match="seconds"):
        patch.setattr(process, "MAX_SECONDS", 0.2)
        render(source, sandbox, x=4, slow=True)
    assert render(source, sandbox, x=5) == "5"
