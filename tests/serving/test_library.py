"""A server's library: folders, downloads, Ollama's models, --config, --keep-alive and /metrics."""

import json
import os
import shutil
from contextlib import ExitStack, closing
from datetime import datetime, timezone

import ollama
import pytest
from prometheus_client.parser import text_string_to_metric_families

from clients import anthropic_client, ollama_client, openai_client
from jmodels_cli import Model
from jmodels_cli.files.glance import glance
from ollama_store import pulled
from serving import serving
from support import assert_refused, eventually, invoke
from tiny_adapters import write_adapter

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "num_predict": 6}
NAME = "acme/eight:Q8_0"
CONFIG = """
["a.gguf"]
max_tokens = 3

[pirate-3.5]
model = "a"
system = "Be a pirate."
temperature = 0.5
top-k = 3
seed = 7
num_predict = 9

[tuned]
model = "models/a.gguf"
lora = "adapter.gguf"
ctx_size = 100
keep_alive = "1h"
"""


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("library")
    (home / "models" / "maker").mkdir(parents=True)
    shutil.copy(tiny(), home / "models" / "a.gguf")
    shutil.copy(tiny("gemma3"), home / "models" / "maker" / "b.gguf")
    shutil.copy(tiny(), home / "secret.gguf")
    write_adapter(home / "adapter.gguf", "llama")
    (home / "jmodels.toml").write_text(CONFIG, "utf-8-sig", newline="\r\n")
    pulled(home / "ollama", "gemma3:latest", tiny("gemma3"))
    return home


@pytest.fixture(scope="module")
def server(home):
    options = "--models-dir", home / "models", "--config", home / "jmodels.toml"
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OLLAMA_MODELS", str(home / "ollama"))
            patch.setenv("HF_HUB_CACHE", str(home / "hub"))
            patch.setenv("JMODELS_CACHE_DIR", str(home / "cache"))
            running = stack.enter_context(serving(*options))
        yield running


@pytest.fixture(scope="module")
def client(server):
    return ollama_client(server)


def names(client):
    return [row.model for row in client.list().models]


def said(client, name, **fields):
    return client.chat(name, HI, **{"options": GREEDY} | fields).message.content


def answer(path, messages=HI, loading=None, **options):
    with Model.load(path, **loading or {}) as model:
        return model.chat(messages, **{"max_tokens": 6} | options).result().text


def seconds_left(client):
    now = datetime.now(timezone.utc)
    return {row.model: (row.expires_at - now).total_seconds() for row in client.ps().models}


def test_what_is_offered(server, client, tiny):
    offered = ["a.gguf", "pirate-3.5", "tuned", "maker/b.gguf", "gemma3:latest"]
    assert names(client) == [card.id for card in openai_client(server).models.list()] == offered
    for name in "maker/b.gguf", "b", "gemma3", "Gemma3:latest":
        assert said(client, name) == answer(tiny("gemma3"))


def test_no_request_opens_another_path(server, home):
    secret = home / "secret.gguf"
    for name in secret, "../secret.gguf", "maker/../../secret.gguf", "secret", "owner/repo", "any":
        for route, body in ("chat", {"messages": HI}), ("show", {}):
            assert server.ask(f"/api/{route}", {"model": str(name)} | body)[0] == 404


def test_files_that_come_change_and_go(client, home, tiny):
    path = home / "models" / "later.gguf"
    path.write_bytes(tiny().read_bytes()[:-100])
    with pytest.raises(ollama.ResponseError, match="cut off") as raised:
        said(client, "later")
    assert str(home) not in raised.value.error
    for name in "llama", "qwen35":
        shutil.copy(tiny(name), path)
        assert said(client, "later") == answer(tiny(name))
    path.unlink()
    assert "later.gguf" not in names(client)
    eventually(lambda: "later.gguf" not in seconds_left(client))


def test_what_is_no_model_costs_only_itself(server, client, home, tiny):
    before, folder = names(client), home / "models" / "odd"
    folder.mkdir()
    for name, content in ("empty", b""), ("page", b"<html>"), (".hidden", tiny().read_bytes()):
        (folder / f"{name}.gguf").write_bytes(content)
    shutil.copy(home / "adapter.gguf", folder)
    os.mkfifo(folder / "pipe.gguf")
    (folder / "gone.gguf").symlink_to("nothing")
    (folder / "loop").symlink_to(folder)
    assert names(client) == names(client) == before
    eventually(lambda: sum("odd/page.gguf" in line for line in server.lines) == 1)
    shutil.rmtree(folder)


def test_a_glance_at_any_bytes(tiny, tmp_path):
    content = tiny().read_bytes()[:900]
    assert (glance(tiny()).architecture, glance(tiny()).context_length) == ("llama", 8192)
    for at in range(4, len(content)):
        for damaged in content[:at], content[:at] + b"\xff" + content[at + 1 :]:
            (tmp_path / "m").write_bytes(damaged)
            assert glance(tmp_path / "m")


def test_a_configured_name_in_every_api(server, client, home, tiny):
    name = "pirate-3.5"
    messages = [{"role": "system", "content": "Be a pirate."}, *HI]
    preset = {"temp": 0.5, "top_k": 3, "seed": 7, "max_tokens": 9}
    expected = answer(tiny(), messages, **preset)
    openai = openai_client(server)
    assert (
        openai.chat.completions.create(model=name, messages=HI).choices[0].message.content
        == expected
    )
    assert openai.responses.create(model=name, input="Hi").output_text == expected
    reply = anthropic_client(server).messages.create(model=name, messages=HI, max_tokens=9)
    assert reply.content[0].text == said(client, name, options={"top_p": 1}) == expected
    own = [{"role": "system", "content": "No."}, *HI]
    assert client.chat(name, own, options=GREEDY).message.content == answer(tiny(), own)
    assert "temperature 0.5" in client.show(name).parameters
    assert client.chat("a", HI).eval_count == 3
    assert len(seconds_left(client).keys() & {name, "a.gguf"}) == 1  # They share their weights.
    assert said(client, "tuned") == answer(tiny(), loading={"lora": home / "adapter.gguf"})
    assert 3000 < seconds_left(client)["tuned"] <= 3600
    assert openai.models.retrieve("tuned").context_length == 100


def test_keep_alive(server, client):
    name = "maker/b.gguf"
    assert client.generate(name, keep_alive=0).done_reason == "unload"
    assert name not in seconds_left(client)
    assert client.chat(name).done_reason == "load"
    assert 200 < seconds_left(client)[name] <= 300
    said(client, name, keep_alive=-1)
    said(client, name)
    assert seconds_left(client)[name] > 1e9
    for keep_alive in 0, "100ms":
        assert said(client, name, keep_alive=keep_alive)
        eventually(lambda: name not in seconds_left(client))


def test_a_named_model_stays_unless_told(tiny):
    with serving(tiny()) as server:
        assert seconds_left(ollama_client(server))[tiny().name] > 1e9
    with serving(tiny(), "--keep-alive", 0) as server:
        client = ollama_client(server)
        eventually(lambda: not seconds_left(client))
        assert said(client, "any") == answer(tiny())


def test_a_download_is_offered_and_never_made(hub):
    with serving() as server:
        client = ollama_client(server)
        assert names(client) == []
        assert server.ask("/api/chat", {"model": NAME, "messages": HI})[0] == 404
        assert not hub.requests
        path = invoke("pull", NAME).stdout.strip()
        asked = len(hub.requests)
        assert said(client, NAME, keep_alive=0) == answer(path)
        assert client.show(NAME).capabilities == ["completion", "tools"]
        invoke("rm", NAME)
        assert server.ask("/api/chat", {"model": NAME, "messages": HI})[0] == 404
        assert len(hub.requests) == asked


def test_metrics(server, client, home):
    def samples():
        with closing(server.send("/metrics")) as connection:
            text = connection.getresponse().read().decode()
        assert "secret" not in text
        families = text_string_to_metric_families(text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    name = 'quote"d\\.gguf'
    shutil.copy(home / "secret.gguf", home / "models" / name)
    long = [{"role": "user", "content": "secret " * 30}]
    replies = [client.chat(name, long, options=GREEDY) for _ in range(2)]
    server.ask("/api/chat", {"model": "secret"})
    server.ask("/secret", {})
    eventually(lambda: samples().get(("jmodels_requests_total", name, "/api/chat", "200")) == 2)
    found = samples()
    count = replies[0].prompt_eval_count
    assert found["jmodels_prompt_tokens_total", name] == 2 * count
    assert found["jmodels_cached_tokens_total", name] == count - 1
    assert found["jmodels_completion_tokens_total", name] == 12
    assert found["jmodels_requests_waiting", name] == found["jmodels_requests_running", name] == 0
    assert found["jmodels_tokens_per_second", name, "decode"] > 0
    assert all(found["jmodels_memory_bytes", name, use] for use in ("weights", "prompt_cache"))
    (home / "models" / name).unlink()


def test_the_page_alone_needs_no_key(tiny):
    def get(path, **headers):
        with closing(server.send(path, None, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers

    with serving(tiny(), "--api-key", "k") as server:
        assert get("/")[1].count("\n") == 1
        _, page, headers = get("/", Accept="text/html")
        assert "<title>" in page and "default-src 'none'" in headers["content-security-policy"]
        assert get("/page/app.js")[0] == 200
        for path in "/metrics", "/api/tags", "/api/ps", "/page/../api/tags", "/page/other":
            assert get(path)[0] == 401
        assert json.loads(get("/api/tags")[1]) == {"error": "the API key is missing or wrong"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[a", "not valid TOML"),
        ("temp = 1", "within a model's table"),
        ("[a]\nmodel = 'none.gguf'", "none.gguf does not exist"),
        ("[a]\nmodel = 'm.gguf'\ntemprature = 1", "unknown option 'temprature'"),
        ("[a]\nmodel = 'm.gguf'\ntemp = 'hot'", "temp must be a number"),
        ("[a]\nmodel = 'm.gguf'\nthreads = 2", "the same for all models"),
        ("[a]\nmodel = 'm.gguf'\nkv_type = 'q3'", "q3"),
        ("[a]\nmodel = 'm.gguf'\nlora = 'none'", "none does not exist"),
        ("[a]\nmodel = 'm.gguf'\noverride_key.llama.block_count = 99", "blk."),
    ],
)
def test_mistakes_in_a_configuration(tiny, tmp_path, text, words):
    shutil.copy(tiny(), tmp_path / "m.gguf")
    (tmp_path / "c.toml").write_text(text)
    assert_refused(invoke("serve", tiny(), "--config", tmp_path / "c.toml", "--port", 0), words)
