"""A template cannot run code, go on for ever or fill memory, and its process may die."""

import signal
import sys
import threading

import pytest

from jmodels_cli.chat.templates import Chat, ChatFormat, Context
from jmodels_cli.errors import JModelsError, OutOfMemoryError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.system import sandbox as process
from jmodels_cli.system.sandbox import Sandbox, SandboxError, WorkerError
from jmodels_cli.tokenizer import Tokenizer

FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = (
    "{{% set n = namespace(x={}) %}}{{% for _ in range(60) %}}{{% set n.x = {} %}}{{% endfor %}}"
)

pytestmark = pytest.mark.own_sandbox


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


@pytest.fixture
def started(monkeypatch):
    """Lists the processes that sandboxes start."""
    children = []
    start = process.subprocess.Popen

    def noting(*arguments, **options):
        children.append(start(*arguments, **options))
        return children[-1]

    monkeypatch.setattr(process.subprocess, "Popen", noting)
    return children


@pytest.fixture
def new_format(tiny):
    metadata = GGUFFile(tiny()).metadata
    return lambda: ChatFormat(metadata, Tokenizer(metadata), Context(999))


# Rendering this takes each of the trials whose results are cached.
ROLES = "system", "user", "assistant", "system", "user"
TRIED = Chat([{"role": role, "content": f"{role} {n}"} for n, role in enumerate(ROLES)])


def test_a_process_that_dies_between_requests_changes_nothing(new_format, started):
    expected = new_format().render(TRIED)
    chat_format = new_format()
    chat_format.render(Chat(TRIED.messages[1:2]))
    for _ in range(2):
        started[-1].kill()
        started[-1].wait()
        assert chat_format.render(TRIED) == expected


def test_a_process_that_dies_during_a_request_changes_nothing(started, monkeypatch):
    sandbox = Sandbox("templates")
    render("", sandbox)
    child = started[0]
    read = child.stdout.read

    def killing(size):
        child.kill()
        child.wait()
        return read(size)

    child.send_signal(signal.SIGSTOP)  # It takes the request, and cannot answer.
    monkeypatch.setattr(child.stdout, "read", killing)
    assert render("{{ x }}", sandbox, x=1) == "1" and len(started) == 2


@pytest.mark.parametrize("trial", [0, 1, 3])
@pytest.mark.parametrize("failure", [SandboxError("too slow"), WorkerError("no more files")])
def test_a_trial_that_fails_by_bad_luck_is_not_cached(new_format, monkeypatch, trial, failure):
    expected = new_format().render(TRIED)
    chat_format = new_format()
    run = Sandbox.run
    calls = iter(range(99))

    def failing_once(*arguments):
        if next(calls) == trial:
            raise failure
        return run(*arguments)

    monkeypatch.setattr(Sandbox, "run", failing_once)
    with pytest.raises(JModelsError, match=str(failure)):
        chat_format.render(TRIED)
    assert chat_format.render(TRIED) == expected


@pytest.mark.parametrize(
    ("target", "name", "value"),
    [
        (sys, "executable", "/no/such/python"),
        (process, "_START", "raise SystemExit(3)"),
        # Its watchdog cannot start, as when the system has no more threads.
        (process, "MAX_SECONDS", 0),
    ],
)
def test_a_process_that_cannot_start_is_tried_again(new_format, monkeypatch, target, name, value):
    chat_format = new_format()
    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError, match="process failed"):
        patch.setattr(target, name, value)
        chat_format.render(TRIED)
    assert chat_format.render(TRIED) == new_format().render(TRIED)
