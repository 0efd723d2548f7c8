"""Which web pages may call the server, and what happens when connections outnumber its files."""

import socket
import sys
from contextlib import ExitStack, closing, contextmanager

import pytest

import serving as launcher
from jmodels_cli.system.resources import allow_open_files
from serving import serving

PATH = "/v1/completions"
QUICK = {"prompt": "a", "max_tokens": 1}
PLAIN = {"Content-Type": "text/plain"}
JSON = {"Content-Type": "application/json; charset=utf-8"}
needs_rlimit = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")


@pytest.fixture(scope="module")
def server(tiny):
    options = "--cors-origin", "https://app.example/", "--allow-host", "proxy.example"
    with serving(tiny(), *options) as server:
        yield server


@pytest.mark.parametrize(
    "origin",
    [
        "https://evil.example",
        "null",
        "",
        "http://localhost:3000",
        "https://app.example.evil.example",
    ],
)
def test_a_foreign_page_starts_no_work(server, origin):
    kinds = "text/plain", "application/x-www-form-urlencoded", "multipart/form-data"
    for headers in {}, JSON, *({"Content-Type": kind} for kind in kinds):
        for path in PATH, "/v1/messages", "/tokenize":
            status, answer = server.ask(path, QUICK, headers | {"Origin": origin})
            assert status == 403
            assert f"--cors-origin {origin}" in answer["error"]["message"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (PLAIN, 200),
        (PLAIN | {"Origin": "https://app.example"}, 200),
        (PLAIN | {"Origin": "http://localhost:8080", "Host": "localhost:8080"}, 200),
        (PLAIN | {"Origin": "http://[::1]:8080", "Host": "[::1]:8080"}, 200),
        (PLAIN | {"Origin": "http://localhost:8081", "Host": "localhost:8080"}, 403),
        # Behind a proxy that rewrites the Host header
        (JSON | {"Origin": "http://proxy.example"}, 200),
        (JSON | {"Origin": "https://chat.example", "Sec-Fetch-Site": "same-origin"}, 200),
        (JSON | {"Origin": "https://chat.example", "Sec-Fetch-Site": "same-site"}, 403),
        # Desktop apps and extensions
        (JSON | {"Origin": "app://obsidian.md"}, 200),
        (PLAIN | {"Origin": "chrome-extension://abc"}, 403),
        ({"Origin": "chrome-extension://abc", "Content-Type": "text/plain; application/json"}, 403),
        # DNS rebinding
        (JSON | {"Origin": "http://evil.example:8080", "Host": "evil.example:8080"}, 403),
    ],
)
def test_which_origins_are_accepted(server, headers, status):
    assert server.ask(PATH, QUICK, headers)[0] == status


def test_every_origin_can_be_allowed(tiny):
    with serving(tiny(), "--cors-origin", "*") as server:
        for origin in "null", "https://a.example":
            assert server.ask(PATH, QUICK, PLAIN | {"Origin": origin})[0] == 200


def test_rebinding_fails_on_a_public_address_too(tiny):
    def status(server, host, scheme="http", **headers):
        return server.ask(PATH, QUICK, {"Host": host, "Origin": f"{scheme}://{host}", **headers})[0]

    with serving(tiny(), "--host", "0.0.0.0", "--allow-host", "box.example") as server:
        assert status(server, "evil.example:8080") == 403
        for host in "192.168.1.5:8080", "box:8080", "box.local:8080", "box.example:8080":
            assert status(server, host) == 200
        assert status(server, "chat.example", "https") == 200
        assert server.ask(PATH, QUICK, {"Host": "any.example"})[0] == 200
    with serving(tiny(), "--host", "0.0.0.0", "--api-key", "k") as server:
        assert status(server, "any.example", Authorization="Bearer k") == 200


@contextmanager
def serving_with_files(soft, hard, *arguments, **limits):
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))\n"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "START", limit + launcher.START)
        # No deadline ends an idle connection within the test.
        with serving(*arguments, HEADER_SECONDS=3600, BODY_SECONDS=3600, **limits) as server:
            yield server


@contextmanager
def idle_connections(server, count, start=b""):
    allow_open_files(1024)
    with ExitStack() as stack:
        address = "127.0.0.1", server.port
        clients = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(count)]
        for client in clients:
            client.sendall(start)
        yield clients


def complaints(server):
    server.process.terminate()
    return server.complaints().splitlines()


@needs_rlimit
def test_a_low_soft_limit_on_files_is_raised(tiny):
    with serving_with_files(256, 1024, tiny()) as server:
        with idle_connections(server, 260) as clients:
            assert server.ask(PATH, QUICK)[0] == 200
            clients[0].sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert clients[0].recv(12) == b"HTTP/1.1 200"
        assert complaints(server) == []


@needs_rlimit
@pytest.mark.parametrize(
    "start",
    [b"", b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 50\r\n\r\n{"],
    ids=["silent", "half a body"],
)
@pytest.mark.slow
def test_under_a_low_hard_limit_idle_connections_give_way(tiny, start):
    endless = {"prompt": [[5]] * 100, "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with serving_with_files(256, 256, tiny(), STOP_SECONDS=0) as server:
        with closing(server.send(PATH, endless)) as busy, idle_connections(server, 400, start):
            # A chat needs files of its own, for the template's process.
            chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
            assert server.ask("/v1/chat/completions", chat)[0] == 200
            server.process.terminate()
            assert b"stopped before" in busy.getresponse().read()
        [line] = server.complaints().splitlines()
        assert "limit of 128 connections" in line


@needs_rlimit
@pytest.mark.slow
def test_when_other_files_take_the_room_idle_connections_give_way_too(tiny):
    with serving_with_files(64, 64, tiny(), RESERVED_FILES=0) as server:
        with idle_connections(server, 64):
            assert server.ask("/health")[0] == 200
        [line] = complaints(server)
        assert "Too many open files" in line


@pytest.mark.slow
def test_more_clients_than_connections_are_all_answered(tiny):
    request = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    options = "--parallel", 1, "--queue", 0
    with (
        serving(tiny(), *options, SPARE_CONNECTIONS=1) as server,
        idle_connections(server, 50, request) as clients,
    ):
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}
