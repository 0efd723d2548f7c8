"""Who may ask, how much, and what happens when a client or the server goes away."""

import json
import re
import signal
import socket
import subprocess
import sys
import time
import tracemalloc
from contextlib import ExitStack, closing, suppress

import pytest

from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.serving.job import Service
from jmodels_cli.serving.openai_api import MAX_LOGPROBS
from jmodels_cli.serving.protocol import MAX_BODY_BYTES, ApiError, Cancellation, encode_json
from jmodels_cli.serving.routes import parse_body, prepare
from serving import serving
from support import PROJECT, assert_refused, invoke

PATH, KEY = "/v1/completions", {"Authorization": "Bearer sesame"}
QUICK = {"prompt": "a", "max_tokens": 1}
ENDLESS = {"prompt": [[5]] * 100, "max_tokens": 8000, "ignore_eos": True}

# This response is quick to compute, and far larger than a connection's buffers.
BULKY = {"prompt": "a" * 7000, "max_tokens": 0, "n": 128, "echo": True, "stream": True}
HEADERS = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5000\r\n\r\n"
ONE_SLOT = "--parallel", 1, "--queue", 0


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


def test_another_host_can_be_allowed(server, impatient):
    docker = {"Host": "Host.Docker.Internal:8080"}
    status, answer = server.ask("/health", None, docker)
    assert status == 403 and "--allow-host host.docker.internal" in answer["error"]["message"]
    assert impatient.ask("/health", None, docker)[0] == 200
    assert impatient.ask("/health", None, {"Host": "evil.example"})[0] == 403


def test_anthropics_routes_have_its_key_header_and_its_errors(server):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    assert status_soon(server, 200)
    for key, given, status, kind in [
        ("sesame", body, 200, None),
        ("wrong", body, 401, "authentication_error"),
        ("sesame", b"{", 400, "invalid_request_error"),
    ]:
        found, answer = server.ask("/v1/messages", given, {"x-api-key": key})
        assert (found, answer["type"]) == (status, "error" if kind else "message")
        assert answer.get("error", {}).get("type") == kind


def test_a_silent_stream_gets_comments(tiny):
    with serving(tiny("gemma3-deep"), "--parallel", 1, KEEP_ALIVE_SECONDS=0.05) as server:
        running = server.send(PATH, ENDLESS | {"stream": True}).getresponse()
        body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "stream": True}
        waiting = server.send("/v1/messages", body).getresponse()
        assert waiting.read(28) == b": keep-alive\n\n" * 2
        running.close()
        assert waiting.read().endswith(b'event: message_stop\ndata: {"type": "message_stop"}\n\n')


def test_each_request_has_a_line_in_the_log_that_never_holds_its_text(tiny):
    secret, long = (
        "my secret",
        QUICK | {"prompt": "my secret " * 20, "max_tokens": 3, "ignore_eos": True},
    )
    schema = {"type": "json_schema", "json_schema": {"schema": {"pattern": f"(?={secret})"}}}
    chat = {"messages": [{"role": "user", "content": secret}], "response_format": schema}
    with serving(tiny()) as server:
        usage = [server.ask(PATH, long)[1]["usage"] for _ in range(2)][1]
        server.ask(PATH, QUICK | {"max_tokens": secret})
        server.ask(PATH, {"prompt": [1, secret]})
        server.ask("/v1/chat/completions", chat)
        server.ask("/nowhere?my=secret")
        server.process.terminate()
        assert server.complaints() == ""
    counts = f"prompt {usage['prompt_tokens']} tokens, {usage['prompt_tokens'] - 1} cached"
    assert re.search(
        f"POST {PATH} 200 in .* {counts}, .*/s . reply 3 tokens, .*/s$", server.lines[1]
    )
    assert " 400 " in server.lines[2] and "max_tokens must be an integer" in server.lines[2]
    assert len(server.lines) == 6 and "secret" not in "".join(server.lines)


def allowed_origin(server, origin):
    with closing(server.send("/health", None, {"Origin": origin})) as connection:
        return connection.getresponse().getheader("Access-Control-Allow-Origin")


def test_cors_only_when_asked_for(server, impatient):
    assert allowed_origin(server, "https://a.example") is None
    assert allowed_origin(impatient, "https://a.example") == "https://a.example"
    assert allowed_origin(impatient, "https://b.example") is None


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/nowhere", None, 404),
        (PATH, None, 405),
        (PATH, b"\xff", 400),
        (PATH, b"[" * 100_000, 400),
        (PATH, b'{"prompt": "\\ud8"}', 400),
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
        assert server.complaints() == "" and server.process.returncode == 0


def connect(server, data):
    """Opens a connection with a small buffer, sends `data`, and reads nothing."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(30)
    client.connect(("127.0.0.1", server.port))
    client.sendall(data)
    return client


def whole_request(body):
    data = json.dumps(body).encode()
    return HEADERS.replace(b"5000", b"%d" % len(data)) + data


def read_until_closed(client):
    received = b""
    with client, suppress(ConnectionResetError):
        while piece := client.recv(4096):
            received += piece
    return received


@pytest.fixture(scope="module")
def impatient(tiny):
    deadlines = {"HEADER_SECONDS": 0.5, "BODY_SECONDS": 0.5, "SEND_SECONDS": 0.5}
    options = (
        *ONE_SLOT,
        "--cors-origin",
        "https://a.example",
        "--allow-host",
        "host.docker.internal",
    )
    with serving(tiny(), *options, **deadlines, MAX_ARRIVING_BYTES=20_000) as server:
        yield server


def test_half_sent_requests_are_closed(impatient):
    answered = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    starts = [b"", HEADERS[:30], HEADERS + b"{", HEADERS.replace(b"/v1", b"/v9"), answered]
    clients = [connect(impatient, start) for start in starts]
    assert clients[-1].recv(12) == b"HTTP/1.1 200"
    clients[-1].sendall(HEADERS[:30])
    statuses = [read_until_closed(client)[9:12] for client in clients]
    assert statuses[:4] == [b"", b"", b"408", b"404"]


def test_headers_that_trickle_in_do_not_put_the_deadline_off(impatient):
    with connect(impatient, HEADERS[:30]) as client, pytest.raises(ConnectionError):
        for _ in range(600):
            client.sendall(b"a")
            time.sleep(0.05)


def test_bodies_that_are_arriving_have_a_limit_together(impatient):
    assert impatient.ask(PATH, QUICK | {"user": "a" * 21_000})[0] == 503
    assert [impatient.ask(PATH, QUICK | {"user": "a" * 15_000})[0] for _ in range(2)] == [200, 200]


def test_a_reader_that_stalls_is_cut_off_and_its_work_stops(impatient):
    endless = ENDLESS | {"stream": True, "logprobs": 3}
    with connect(impatient, whole_request(endless)) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        assert status_soon(impatient, 200)
        assert b"[DONE]" not in read_until_closed(client)


@pytest.mark.slow
def test_slow_clients_keep_nobody_out_and_do_not_hold_up_a_stop(tiny):
    with serving(tiny(), *ONE_SLOT, STOP_SECONDS=0.2) as server, ExitStack() as clients:
        for start in HEADERS[:30], HEADERS + b"{":
            clients.enter_context(connect(server, start))
        assert server.ask(PATH, QUICK)[0] == 200
        for streams in True, False:
            reader = clients.enter_context(
                connect(server, whole_request(BULKY | {"stream": streams}))
            )
            assert reader.recv(12) == b"HTTP/1.1 200" and status_soon(server, 200)
        server.process.terminate()
        assert server.complaints() == "" and server.process.returncode == 0
        assert b"usage" not in read_until_closed(reader)


@pytest.mark.parametrize(
    ("signals", "seconds", "status"), [([signal.SIGTERM], 0.2, 0), ([signal.SIGINT] * 2, 600, 130)]
)
@pytest.mark.slow
def test_what_a_stop_cuts_short_never_looks_finished(tiny, signals, seconds, status):
    endless = {"max_tokens": 8000, "ignore_eos": True, "n": 100}
    chat = endless | {"messages": [{"role": "user", "content": "a"}], "stream": True}
    with serving(
        tiny("gemma3-deep"), "--parallel", 2, "--queue", 1, STOP_SECONDS=seconds
    ) as server:
        stream = server.send("/v1/chat/completions", chat).getresponse()
        running, waiting = server.send(PATH, ENDLESS), server.send(PATH, ENDLESS)
        time.sleep(0.3)
        assert status_soon(server, 429)
        for number in signals:
            server.process.send_signal(number)
            time.sleep(0.2)
        *chunks, last = map(json.loads, stream.read().split(b"data: ")[1:])
        assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
        assert "stopped before" in last["error"]["message"]
        assert [running.getresponse().status, waiting.getresponse().status] == [503, 503]
        assert server.complaints().strip() == ""
        assert server.process.returncode == status


@pytest.fixture(scope="module")
def service(tiny):
    with closing(LoadedModel.load(tiny(), LoadOptions(threads=1))) as model:
        yield Service(model, "m")


@pytest.fixture
def tokenized(monkeypatch):
    """Lists the lengths of the prompts that are tokenized."""
    lengths, plain_prompt = [], LoadedModel.plain_prompt

    def counting(model, prompt, special):
        lengths.append(len(prompt))
        return plain_prompt(model, prompt, special)

    monkeypatch.setattr(LoadedModel, "plain_prompt", counting)
    return lengths


@pytest.mark.parametrize("huge", [[5] * 2_000_000, "a" * 2_000_000], ids=["ids", "letters"])
def test_a_prompt_that_cannot_fit_is_refused_before_the_others_are_read(service, tokenized, huge):
    with pytest.raises(ApiError, match="does not fit"):
        prepare(service, PATH, {"prompt": ["rain"] * 100 + [huge]}, Cancellation())
    with pytest.raises(ApiError, match="128 choices"):
        prepare(service, PATH, {"prompt": [huge] * 2, "n": 65}, Cancellation())
    assert tokenized == [2_000_000]


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 1}])
def test_token_ids_that_cannot_fit_are_not_even_parsed(layout):
    def parsed(prompt):
        return parse_body(8192, PATH, json.dumps({"prompt": prompt, "n": 1}, **layout).encode())

    full, over = [5] * 8192, [5] * 8193
    for prompt in full, [full, full], [[5]] * 128, f'"prompt": {over}':
        assert parsed(prompt)["prompt"] == prompt
    for prompt, cause in (over, "8193 tokens"), ([[5], over], "8193 tokens"), ([[5]] * 129, "128"):
        with pytest.raises(ApiError, match=cause):
            parsed(prompt)


def test_no_more_prompts_are_read_after_a_hang_up(service, tokenized, monkeypatch):
    cancellation, counting = Cancellation(), LoadedModel.plain_prompt
    monkeypatch.setattr(
        LoadedModel, "plain_prompt", lambda *given: cancellation.cancel() or counting(*given)
    )
    with pytest.raises(ApiError):
        prepare(service, PATH, {"prompt": ["rain"] * 100}, cancellation)
    assert tokenized == [4]


def test_log_probabilities_have_a_bound(service):
    chat = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20}
    scoring = {"prompt": [[5] * 2048] * 128, "echo": True, "max_tokens": 1}
    for path, accepted, too_much, field in [
        (
            "/v1/chat/completions",
            chat | {"n": 128, "max_tokens": 1024},
            {"max_tokens": None},
            "top_",
        ),
        ("/v1/chat/completions", chat | {"max_tokens": 10**9}, {"n": 128}, "top_"),
        (PATH, scoring | {"logprobs": 10}, {"logprobs": 20}, ""),
    ]:
        prepare(service, path, accepted, Cancellation())
        with pytest.raises(ApiError, match=f"the limit is {MAX_LOGPROBS}") as error:
            prepare(service, path, accepted | too_much, Cancellation())
        assert (error.value.status, error.value.param) == (400, f"{field}logprobs")


@pytest.mark.slow
def test_a_response_takes_little_more_memory_than_its_text(service):
    body = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20}
    body |= {"n": 32, "max_tokens": 8, "ignore_eos": True, "temperature": 0}
    encode_json(prepare(service, "/v1/chat/completions", body, Cancellation()).response())
    job = prepare(service, "/v1/chat/completions", body, Cancellation())
    tracemalloc.start()
    try:
        size = len(encode_json(job.response()))
        assert tracemalloc.get_traced_memory()[1] < 4 * size
    finally:
        tracemalloc.stop()


def test_starting_up(server, tiny):
    assert server.notices == ""
    with serving(tiny(), "--host", "0.0.0.0") as public:
        assert "--api-key" in public.notices
        assert public.ask("/health", None, {"Host": "box.example"})[0] == 200
    assert_refused(invoke("serve", tiny(), "--port", server.port), "cannot listen")
    assert invoke("serve", tiny(), "--api-key", "").returncode == 2


def test_without_the_extra_it_says_how_to_install_it(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert_refused(invoke("serve", tiny()), "[server]")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_short_soak(tiny):
    script = PROJECT / "scripts/benchmarks/soak.py"
    command = [sys.executable, script, tiny("qwen35"), tiny("gemma3"), "--requests", "400"]
    command.append("--no-prompt-cache")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
