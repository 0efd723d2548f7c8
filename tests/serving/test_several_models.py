"""Embeddings and reranking over HTTP and in batches, and several models in one server."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import openai
import pytest

from clients import openai_client
from jmodels_cli import Model
from jmodels_cli.engine import memory
from jmodels_cli.errors import OutOfMemoryError
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loop import Generation
from jmodels_cli.serving.catalog import Catalog
from jmodels_cli.serving.listings import Library, Listing
from jmodels_cli.serving.protocol import ApiError, Cancellation
from serving import serving
from support import assert_refused, assert_same_bits, invoke

TEXTS = ["the rain", "in Spain", "stays"]
BERT = "bert-Q8_0.gguf"


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(), tiny("bert"), tiny("bert-reranker")) as running:
        yield running


@pytest.fixture(scope="module")
def expected(tiny):
    with Model.load(tiny("bert")) as model:
        return model.embed(TEXTS)


def embedded(server, **fields):
    # The client asks for base64 unless told otherwise, which its own strict types refuse.
    client = openai_client(server)
    client._strict_response_validation = fields.get("encoding_format") == "float"
    response = client.embeddings.create(model=BERT, **fields)
    assert [item.index for item in response.data] == list(range(len(response.data)))
    return np.array([item.embedding for item in response.data], np.float32), response


def test_embeddings(server, expected):
    fields = {"model": BERT, "add_special": True}
    ids = [server.ask("/tokenize", fields | {"content": t})[1]["tokens"] for t in TEXTS]
    for fields in {"input": TEXTS}, {"input": TEXTS, "encoding_format": "float"}, {"input": ids}:
        vectors, response = embedded(server, **fields)
        assert_same_bits(vectors, expected)
        assert (response.model, response.usage.total_tokens) == (BERT, sum(map(len, ids)))
    for one in TEXTS[0], ids[0]:
        assert_same_bits(embedded(server, input=one)[0], expected[:1])
    short = expected[:, :8] / np.linalg.norm(expected[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(embedded(server, input=TEXTS, dimensions=8)[0], short, atol=1e-6)


def test_rerank(server, tiny):
    with Model.load(tiny("bert-reranker")) as model:
        scores = model.rerank("rain", TEXTS).tolist()
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    body = {"query": "rain", "documents": documents, "top_n": 2, "return_documents": True}
    expected = [
        {
            "index": index,
            "relevance_score": pytest.approx(1 / (1 + np.exp(-scores[index]))),
            "logit": scores[index],
            "document": {"text": TEXTS[index]},
        }
        for index in np.argsort(scores)[:0:-1].tolist()
    ]
    for route in "/v1/rerank", "/v2/rerank", "/rerank":
        assert server.ask(route, body)[1]["results"] == expected


def test_a_long_text_is_cut_as_the_request_or_the_server_says(server, tiny):
    def tokens(server, route, **body):
        status, response = server.ask(route, body)
        return response["usage"]["total_tokens"] if status == 200 else response["error"]["message"]

    long = "1" * 400
    assert "--truncate" in tokens(server, "/v1/embeddings", input=long)
    assert tokens(server, "/v1/embeddings", input=long, truncate_prompt_tokens=-1) == 320
    assert tokens(server, "/v1/embeddings", input=long, truncate_prompt_tokens=9) == 9
    empty = tokens(server, "/rerank", query="a", documents=[""])
    assert tokens(server, "/rerank", query="a", documents=[long], max_tokens_per_doc=7) == empty + 7
    with serving(tiny("bert"), "--truncate") as cutting:
        assert tokens(cutting, "/v1/embeddings", input=long) == 320
        assert "the model's limit" in tokens(cutting, "/v1/embeddings", input=long, truncate=False)


def test_any_name_goes_to_the_only_model_that_can_answer(server, tiny):
    for name in "any", "claude-haiku-4-5":
        assert server.ask("/v1/embeddings", {"model": name, "input": "a"})[1]["model"] == BERT
        reply = server.ask("/v1/completions", {"model": name, "prompt": "a"})[1]
        assert reply["model"] == tiny().name


def catalog_of(names, path):
    """Each name has options of its own, and so its own copy of the model."""
    options = LoadOptions()
    listings = [Listing.named(name, str(path), replace(options, date=name), 300) for name in names]
    return closing(Catalog(Library(listings, options)))


def test_a_hub_name_is_known_with_its_type_or_without(tiny):
    names = "a/b", "c/d:Q4_0", "c/d:Q8_0", "e/f:Q8_0"
    with catalog_of(names, tiny()) as catalog:
        for given, found in ("a/b:Q8_0", "a/b"), ("c/d:q8_0", "c/d:Q8_0"), ("e/f", "e/f:Q8_0"):
            assert catalog.find(given, "generate").name == found
        for given in "c/d", "e/f:F16", "any":
            with pytest.raises(ApiError, match="no such model"):
                catalog.find(given, "generate")


def test_a_resumed_batch_has_its_scores_on_one_scale(tiny, tmp_path):
    bodies = [{"query": query, "documents": TEXTS} for query in "ab"]
    lines = [json.dumps({"custom_id": b["query"], "url": "/v1/rerank", "body": b}) for b in bodies]
    source, output = tmp_path / "in", tmp_path / "out"

    def rows(count):
        source.write_text("\n".join(lines[:count]))
        invoke("batch", tiny("bert-reranker"), source, "--output", output)
        return list(map(json.loads, output.read_text().splitlines()))

    [row] = rows(1)
    stored = json.loads(json.dumps(row))
    for result in stored["response"]["body"]["results"]:  # This is how 0.1.0 wrote it.
        result["relevance_score"] = result.pop("logit")
    output.write_text(json.dumps(stored) + "\n")
    assert rows(1) == [stored]
    first, second = rows(2)
    assert (first, second["custom_id"]) == (row, "b")


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("embeddings", {"input": []}, "input must have 1 to"),
        ("embeddings", {"input": ["a", None]}, "input[1] must be"),
        ("embeddings", {"input": ["a", "1" * 400]}, "input[1] has 403 tokens"),
        ("embeddings", {"input": [[90000]]}, "LangChain"),
        ("embeddings", {"input": "a", "dimensions": 65}, "from 1 to 64"),
        ("embeddings", {"input": "a", "model": "llama-Q8_0"}, "generates text"),
        ("completions", {"prompt": "a", "model": BERT}, "/v1/embeddings"),
        ("rerank", {"query": "a", "documents": "b"}, "documents must have"),
        ("rerank", {"query": "a", "documents": [{}]}, "documents[0] must be"),
    ],
)
def test_refusals(server, route, body, words):
    status, response = server.ask(f"/v1/{route}", body)
    assert status == 400 and words in response["error"]["message"]


def test_a_request_names_only_what_the_command_line_did(server, tiny):
    client = openai_client(server)
    assert [card.id for card in client.models.list()][:2] == [tiny().name, BERT]
    assert client.models.retrieve(BERT).context_length == 320
    for name in tiny("nomic-bert"), tiny("bert"), "owner/repo":
        with pytest.raises(openai.NotFoundError, match=f"this server has .*{BERT}"):
            client.embeddings.create(model=str(name), input="a")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    assert client.completions.create(model=tiny().name, prompt="a", max_tokens=2).choices
    assert server.ask("/tokenize", {"content": "a"})[0] == 400


def test_mistakes_show_at_the_start(tiny, tmp_path):
    (tmp_path / "bad.gguf").write_text("no")
    assert_refused(invoke("serve", tiny(), tmp_path / "bad.gguf", "--port", 0), "bad.gguf")
    assert "two of the models" in invoke("serve", tiny(), tiny(), "--port", 0).stderr


def test_a_batch_of_embeddings(tiny, expected, tmp_path):
    lines = [{"custom_id": t, "url": "/v1/embeddings", "body": {"input": t}} for t in TEXTS]
    (source := tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    for new in 3, 0:
        done = invoke("batch", tiny("bert"), source, "--output", tmp_path / "out")
        assert f"{new} of them new; 0 are errors" in done.stderr
    rows = map(json.loads, (tmp_path / "out").read_text().splitlines())
    found = {row["custom_id"]: row["response"]["body"]["data"][0]["embedding"] for row in rows}
    assert_same_bits(np.array([found[text] for text in TEXTS], np.float32), expected)


@pytest.fixture
def catalog(tiny, monkeypatch):
    """Has three models of one size, on a machine with room for two."""
    with Model.load(tiny("bert")) as model:
        size = sum(model._loaded.device.memory._weights.values())
    monkeypatch.setattr(memory, "HEADROOM", 0)
    monkeypatch.setattr(memory, "RESERVE", 0)
    monkeypatch.setattr(memory, "physical_memory", lambda: size * 5 // 2)
    with catalog_of("abc", tiny("bert")) as models:
        yield models


@contextmanager
def using(catalog, name, cancellation=None):
    listing = catalog.find(name)
    with catalog.turn(listing, catalog.entry(listing)) as turn:
        yield catalog.model(turn, cancellation or Cancellation())


def use(catalog, name, cancellation=None):
    with using(catalog, name, cancellation) as model:
        return model


def loaded(catalog):
    return "".join(sorted(entry.listing.name for entry, _ in catalog.loaded()))


def test_the_model_that_was_idle_longest_goes(catalog):
    assert loaded(catalog) == ""
    models = [(use(catalog, name), loaded(catalog)) for name in "abacb"]
    assert [names for _, names in models] == ["a", "ab", "ab", "ac", "bc"]
    assert len({model.device for model, _ in models}) == 1


def test_a_model_waits_for_those_in_use(catalog):
    for name in "ab":
        use(catalog, name)
    with using(catalog, "a"):
        with using(catalog, "b"):
            threading.Timer(0.2, (cancellation := Cancellation()).cancel).start()
            with pytest.raises(ApiError):
                use(catalog, "c", cancellation)
            waiting = [threading.Thread(target=use, args=(catalog, "c")) for _ in range(2)]
            for thread in waiting:
                thread.start()
            assert loaded(catalog) == "ab"
        for thread in waiting:
            thread.join()
    assert loaded(catalog) == "ac"


def test_clients_that_loop_on_one_model_do_not_starve_another(catalog, monkeypatch):
    size, done, served = catalog.facts_of(catalog.find("a")).weight_bytes, threading.Event(), []
    monkeypatch.setattr(memory, "physical_memory", lambda: size * 3 // 2)

    def loop():
        while not done.is_set():
            with using(catalog, "a"):
                served.append("a")
                time.sleep(0.01)

    with ThreadPoolExecutor(4) as threads:
        loops = [threads.submit(loop) for _ in range(3)]
        try:
            while len(served) < 9:
                assert not any(future.done() for future in loops)
            threads.submit(use, catalog, "b").result(60)
            count = len(served)
            while len(served) == count:
                assert not any(future.done() for future in loops)
        finally:
            done.set()
    assert loaded(catalog) == "a"


def test_a_model_that_only_just_fits_waits_for_a_reply(tiny, monkeypatch):
    def reply(model):
        options = {"max_tokens": 140, "ignore_eos": True, "speculate": False}
        return Generation(model, model.plain_prompt([5] * 122), options)

    with catalog_of("ab", tiny()) as catalog:
        size = catalog.facts_of(catalog.find("a")).weight_bytes
        context = use(catalog, "a").generator.kv_layout.size(122 + 140)
        total = memory.RESERVE + size + 2 * context
        monkeypatch.setattr(memory, "physical_memory", lambda: total)
        monkeypatch.setattr("jmodels_cli.store.loading.SPARE_DISK", 1 << 60)
        with ThreadPoolExecutor(1) as thread:
            with using(catalog, "a") as model:
                (generation := reply(model)).step()
                other = thread.submit(use, catalog, "b")
                assert not wait([other], timeout=0.5).done
                assert len(generation.result().token_ids) == 140
            other.result(60)


def test_a_model_that_can_never_fit_is_refused(catalog, monkeypatch):
    use(catalog, "a")
    monkeypatch.setattr(memory, "physical_memory", lambda: 1000)
    monkeypatch.setattr("jmodels_cli.store.loading.SPARE_DISK", 1 << 60)
    with pytest.raises(OutOfMemoryError):
        use(catalog, "b")
