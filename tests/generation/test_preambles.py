"""A system message and tools are computed once, for all conversations and across restarts."""

import random
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest

from jmodels_cli import Model
from jmodels_cli.chat.templates import Chat
from jmodels_cli.engine.device import AbortedError
from jmodels_cli.engine.native import PAGE
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.scheduler import Scheduler
from scripted import function, model_with, published
from serving import serving

QUICK = {"max_tokens": 3, "ignore_eos": True, "logprobs": 0}
KINDS = ["llama", "gemma3", "qwen35", "lfm2"]


def words(seed, count):
    return "".join(random.Random(seed).choices("0123456789", k=count))


SYSTEM = words(0, 1500)


def chat(said, system=SYSTEM):
    return [{"role": "system", "content": system}, {"role": "user", "content": said}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "prompts"


@contextmanager
def served(path, caches_on_disk="preambles"):
    options = LoadOptions(ctx_size=4000, caches_on_disk=caches_on_disk)
    with Model(LoadedModel.load(path, options)) as model:
        yield model


def cached_tokens(model, messages):
    """The answer must be the one with no cache."""
    result = model.chat(messages, **QUICK).result()
    assert result.logprobs == model.chat(messages, **QUICK, prompt_cache=False).result().logprobs
    return result.cached_tokens


def members(folder):
    [entry] = folder.iterdir()
    with zipfile.ZipFile(entry) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("name", KINDS)
def test_a_second_conversation_starts_where_the_preamble_ends(tiny, folder, name):
    with served(tiny(name)) as model:
        assert cached_tokens(model, chat(words(1, 1300))) == 0
        assert cached_tokens(model, chat(words(2, 300))) > len(SYSTEM)
    with served(tiny(name)) as model:
        assert cached_tokens(model, chat(words(3, 300))) > len(SYSTEM) - PAGE
    with served(tiny(name)) as model:
        changed_end = SYSTEM[:-100] + words(4, 100)
        assert cached_tokens(model, chat("a", changed_end)) > len(SYSTEM) - 256 - PAGE
    modes = {path.stat().st_mode & 0o777 for path in folder.iterdir()}
    assert (folder.stat().st_mode & 0o777, modes) == (0o700, {0o600})


@pytest.mark.parametrize("name", KINDS)
def test_no_byte_on_disk_depends_on_what_the_user_said(tiny, folder, name):
    written = []
    for said in words(1, 400), "A":
        with served(tiny(name)) as model:
            model.chat(chat(said), **QUICK).result()
        written.append(members(folder))
        next(folder.iterdir()).unlink()
    assert written[0] == written[1]


def test_nothing_is_written_without_a_preamble_or_the_cache(tiny, folder):
    with served(tiny()) as model:
        model.chat(words(1, 900), **QUICK).result()
        model.generate(words(1, 900), **QUICK).result()
        model.chat(chat("a"), **QUICK, prompt_cache=False).result()
    assert not folder.exists()


def test_a_server_never_reads_the_prompts_of_run(tiny):
    with served(tiny(), "prompts") as model:
        cached_tokens(model, chat("a"))
    with served(tiny()) as model:
        assert cached_tokens(model, chat("a")) == 0


def test_as_much_is_written_as_the_limit_allows(tiny, folder, monkeypatch):
    monkeypatch.setenv("JMODELS_PROMPT_CACHE_MIB", "1")
    system = words(0, 3800)
    for expected in (0, 1), (PAGE, 3500):
        with served(tiny()) as model:
            assert cached_tokens(model, chat("a", system)) in range(*expected)
    assert 1 << 19 < sum(path.stat().st_size for path in folder.iterdir()) <= 1 << 20


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_client_that_hangs_up_leaves_what_was_computed(tiny, monkeypatch, name):
    def run(self, request, segment, original=Scheduler.run):
        if segment.sequence.length > 1000:
            raise AbortedError
        return original(self, request, segment)

    with served(tiny(name)) as model, monkeypatch.context() as patch:
        patch.setattr(Scheduler, "run", run)
        assert model.chat(chat("a"), **QUICK).result().finish_reason == "abort"
    with served(tiny(name)) as model:
        assert cached_tokens(model, chat("b")) >= 3 * PAGE


def test_a_hit_reads_only_the_pages_that_it_uses(tiny, monkeypatch):
    with served(tiny()) as model:
        cached_tokens(model, chat("a"))
    read = []
    monkeypatch.setattr(
        zipfile.ZipFile,
        "read",
        lambda self, name, original=zipfile.ZipFile.read: read.append(name) or original(self, name),
    )
    with served(tiny()) as model:
        found = cached_tokens(model, chat("a", SYSTEM[:300] + words(1, 300)))
    assert found > 300
    assert [name for name in read if name.startswith("page")] == [f"page-{n}-0" for n in range(3)]


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B", "google-gemma-4-31B-it"])
def test_a_side_request_shares_the_system_message_or_the_tools(tmp_path, name):
    tools = [function(f"f{number}", a={"type": "string"}) for number in range(4)]
    with Model.load(model_with(tmp_path / "m", published(name)), ctx_size=9000) as model:
        encode = model._loaded.chat_format.encode
        main = encode(Chat(chat("a"), tools))
        others = Chat(chat("b"), tools), Chat(chat("a", "Be brief."), tools), Chat(chat("a"))
        for other in map(encode, others):
            size = min(len(main.tokens), len(other.tokens))
            shared = np.flatnonzero(np.subtract(main.tokens[:size], other.tokens[:size]))[0]
            assert shared < 50 or any(shared - 2 <= end <= shared for end in main.preamble)


@pytest.mark.slow
def test_a_server_that_is_started_again(tiny, folder):
    def ask(said, *options):
        system = [
            {"type": "text", "text": t} for t in (f"x-anthropic-billing-header: {said}", SYSTEM)
        ]
        body = {"system": system, "messages": chat(said)[1:], "max_tokens": 8, "temperature": 0}
        with serving(tiny("qwen35"), "-c", 4000, *options) as server:
            reply = server.ask("/v1/messages", body)[1]
        return reply["content"], reply["usage"]["cache_read_input_tokens"]

    expected, _ = ask("b", "--no-prompt-cache")
    assert not folder.exists()
    assert ask("a")[1] == 0
    content, cached = ask("b")
    assert content == expected
    assert cached > len(SYSTEM) - PAGE
