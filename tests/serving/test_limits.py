"""Who may ask, how much, and what happens when a client or the server goes away."""

import subprocess
import sys
import time
from contextlib import closing

import pytest

from jmodels_cli.serving.requests import MAX_BODY_BYTES
from serving import serving
from support import PROJECT, assert_refused, jmodels

PATH, KEY = "/v1/completions", {"Authorization": "Bearer sesame"}
QUICK = {"prompt": "a", "max_tokens": 1}
ENDLESS = {"prompt": [[5]] * 100, "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(
        tiny("gemma3-deep"), "--api-key", "sesame", "--parallel", 1, "--queue", 0
    ) as server:
        yield server


def status_soon(server, status):
    deadline = time.monotonic() + 30
    while (found := server.ask(PATH, QUICK, KEY)[0]) != status and time.monotonic() < deadline:
        time.sleep(0.01)
    return found == status


def test_the_key_guards_all_but_health(server):
    assert server.ask("/health") == (200, {"status": "ok"})
    for headers in {}, {"Authorization": "Bearer sesam\xe9"}, {"Authorization": "sesame"}:
        for path, body in ("/v1/models", None), (PATH, QUICK), ("/nowhere", None):
            status, answer = server.ask(path, body, headers)
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
    assert server.ask("/v1/models", None, KEY)[0] == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1", 200),
        ("[::1]:8080", 200),
        ("evil.example", 403),
        ("127.0.0.1.evil.example", 403),
        ("[", 403),
    ],
)
def test_the_host_header(server, host, status):
    assert server.ask("/health", None, {"Host": host})[0] == status


def allowed_origin(server, origin):
    with closing(server.send("/health", None, {"Origin": origin})) as connection:
        return connection.getresponse().getheader("Access-Control-Allow-Origin")


def test_cors_only_when_asked_for(server, tiny):
    assert allowed_origin(server, "https://a.example") is None
    with serving(tiny(), "--cors-origin", "https://a.example") as other:
        assert allowed_origin(other, "https://a.example") == "https://a.example"
        assert allowed_origin(other, "https://b.example") is None


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/nowhere", None, 404),
        (PATH, None, 405),
        (PATH, b"\xff", 400),
        (PATH, b"[" * 100_000, 400),
        (PATH, b'{"prompt": "\\ud800"}', 400),
        (PATH, b" " * (MAX_BODY_BYTES + 1), 413),
    ],
    ids=range(6),
)
def test_errors_have_openais_shape(server, path, body, status):
    found, answer = server.ask(path, body, KEY)
    assert (found, answer["error"].keys()) == (status, {"message", "type", "param", "code"})


@pytest.mark.parametrize(
    "body",
    [ENDLESS, ENDLESS | {"stream": True}, {"prompt": [[n] * 8000 for n in range(5, 100)]}],
    ids=["whole", "streamed", "prefill"],
)
def test_a_full_queue_gives_429_until_the_connection_closes(server, body):
    assert status_soon(server, 200)
    with closing(server.send(PATH, body, KEY)):
        time.sleep(0.3)
        assert status_soon(server, 429) and server.ask("/health")[0] == 200
    assert status_soon(server, 200)


def test_sigterm_lets_a_running_request_finish(tiny):
    body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True}
    with serving(tiny("gemma3-deep")) as server, closing(server.send(PATH, body)) as connection:
        response = connection.getresponse()
        server.process.terminate()
        *_, last, done = response.read().split(b"data: ")
        assert b'"finish_reason": "length"' in last and done == b"[DONE]\n\n"
        assert server.process.communicate(timeout=30)[1] == "" and server.process.returncode == 0


def test_starting_up(server, tiny):
    assert server.notices == ""
    with serving(tiny(), "--host", "0.0.0.0") as public:
        assert "--api-key" in public.notices
        assert public.ask("/health", None, {"Host": "box.example"})[0] == 200
    assert_refused(jmodels("serve", tiny(), "--port", server.port), "cannot listen")
    assert jmodels("serve", tiny(), "--api-key", "").returncode == 2


def test_without_the_extra_it_says_how_to_install_it(tiny):
    code = (
        "import sys; sys.modules['uvicorn'] = None; from jmodels_cli.commands import main; main()"
    )
    command = [sys.executable, "-c", code, "serve", tiny()]
    assert_refused(subprocess.run(command, capture_output=True, text=True, check=False), "[server]")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_short_soak(tiny):
    command = [
        sys.executable,
        PROJECT / "scripts/benchmarks/soak.py",
        tiny("qwen35"),
        "--requests",
        "400",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
