"""With pictures too, logits depend on nothing but the prompt."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.chat import pictures
from jmodels_cli.engine import memory, staged
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.engine.staged import StagedProgram
from jmodels_cli.generation.looking import Looking
from random_model import as_type, write_model
from support import assert_same_bits, force_sketch
from tiny import DRAFTING
from tiny_seeing import SEEING, answer_logits, drawn, prompt_of, saved, write_seeing

PICTURES = [drawn(150, 83, 1), drawn(41, 70, 2)]
ASKED = "what is in these"
HASHES = {
    "idefics3": "fb7584d6481665f2",
    "qwen2.5": "f233550a7e4e515f",
    "qwen3": "50b8281add2ae9f2",
    "qwen3.5": "30107a9ba004699e",
    "gemma3": "695dbef61302fb35",
    "gemma4": "cba6ad3146f4cf9a",
    "gemma4-small": "429783e89e9d45ec",
    "gemma4-unified": "3ceb4df2d98574f4",
    "glm": "28878481d7269ae2",
    "lfm2": "f4c204996f446634",
    "pixtral": "fc3fb806dae07948",
}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    return cache(lambda name, kind="Q8_0": write_seeing(folder, name, kind))


@pytest.fixture
def encoded(monkeypatch):
    """Lists the tiles that are encoded."""
    tiles, encode = [], Looking._encode
    monkeypatch.setattr(Looking, "_encode", lambda *a: (tiles.append(a[2]), encode(*a))[1])
    return tiles


def logits_of(path, patch, images=PICTURES, text=ASKED, **settings):
    with Model.load(path, **settings) as model:
        return answer_logits(model, text, patch, images=images, prompt_cache=False)[0]


@pytest.mark.parametrize("name", SEEING)
def test_each_encoder_has_its_hash(seeing, monkeypatch, name):
    """Emulated CPUs run this too."""
    logits = logits_of(seeing(name), monkeypatch, image_tokens=70)
    assert hashlib.sha256(logits.tobytes()).hexdigest()[:16] == HASHES[name]


@pytest.mark.parametrize("name", SEEING)
@pytest.mark.slow
def test_any_kernels_threads_and_batches(seeing, monkeypatch, name):
    path = seeing(name, "F16" if name.startswith("qwen") else "Q8_0")
    expected = logits_of(path, monkeypatch, image_tokens=70)
    for index, isa in enumerate(KERNELS):
        monkeypatch.setattr(staged, "PASS_ROWS", (5, 61, 1000)[index % 3])
        settings = {"isa": isa, "threads": 1 + index % 3, "batch_size": (1, 37, 600)[index % 3]}
        assert_same_bits(logits_of(path, monkeypatch, image_tokens=70, **settings), expected)


@pytest.mark.parametrize("name", SEEING)
@pytest.mark.slow
def test_a_second_question_encodes_nothing(seeing, monkeypatch, encoded, name):
    other = "tell me something else " * 12
    with Model.load(seeing(name)) as model:
        model.chat(ASKED * 30, images=PICTURES, max_tokens=3).result()
        model._loaded.sight.cache._entries.clear()
        encoded.clear()
        again = [saved(PICTURES[0], compress_level=1), saved(PICTURES[1], "WEBP", lossless=True)]
        found, result = answer_logits(model, other, monkeypatch, images=again)
        assert result.cached_tokens >= prompt_of(model, "", again).pictures[-1].slots.stop
        assert not encoded and not result.encode_s

        changed = PICTURES[1].copy()
        changed.putpixel((3, 3), (1, 2, 3))
        _, result = answer_logits(model, other, monkeypatch, images=[PICTURES[0], changed])
        assert result.cached_tokens <= prompt_of(model, "", again).pictures[-1].slots.start
        assert encoded
    assert_same_bits(found, logits_of(seeing(name), monkeypatch, text=other))


def test_a_picture_that_moves_is_not_encoded_again(seeing, monkeypatch, encoded):
    with Model.load(seeing("qwen3")) as model:
        model.chat(ASKED, images=PICTURES, max_tokens=1).result()
        found, _ = answer_logits(model, ASKED, monkeypatch, images=PICTURES[::-1])
    assert len(encoded) == 2
    assert_same_bits(found, logits_of(seeing("qwen3"), monkeypatch, PICTURES[::-1]))


def test_pictures_whose_first_keys_collide_are_told_apart(seeing, monkeypatch):
    expected, keys = logits_of(seeing("glm"), monkeypatch, PICTURES[1:]), pictures.Placed.keys
    monkeypatch.setattr(pictures.Placed, "keys", lambda self: np.r_[[-7] * 3, keys(self)[3:]])
    with Model.load(seeing("glm")) as model:
        model.chat(ASKED, images=PICTURES[:1], max_tokens=1).result()
        assert_same_bits(answer_logits(model, ASKED, monkeypatch, images=PICTURES[1:])[0], expected)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_a_conversation_goes_on_from_the_cache(seeing, monkeypatch, name):
    with Model.load(seeing(name), kv_type="q8") as model:
        first = {"role": "user", "content": [{"type": "image", "image": PICTURES[0]}]}
        reply = model.chat([first], max_tokens=4).result().message
        messages = [first, reply, {"role": "user", "content": "and this"}]
        found, result = answer_logits(model, messages, monkeypatch, images=PICTURES[1:])
        fresh = answer_logits(model, messages, monkeypatch, images=PICTURES[1:], prompt_cache=False)
    assert result.cached_tokens > 64
    assert_same_bits(found, fresh[0])


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-unified", "pixtral"])
def test_beside_other_requests(seeing, name):
    jobs = [(f"{ASKED} {n}", PICTURES[: n % 3]) for n in range(9)]
    with Model.load(seeing(name), batch_size=48) as model:

        def answer(job, **options):
            settings = {"max_tokens": 12, "ignore_eos": True, "logprobs": 0, "repeat_penalty": 1.3}
            return model.chat(job[0], images=job[1], **settings, **options).result().logprobs

        alone = [answer(job, prompt_cache=False, speculate=False) for job in jobs]
        with ThreadPoolExecutor(9) as threads:
            assert list(threads.map(answer, jobs)) == alone


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_with_every_drafter_and_a_choice(seeing, monkeypatch, costs, tmp_path, name):
    options = {"images": PICTURES, "max_tokens": 30, "ignore_eos": True, "logprobs": 0}
    with Model.load(seeing(name)) as model:
        expected = model.chat(ASKED, speculate=False, **options).result()
        choice = model.chat(ASKED, images=PICTURES, choices=["the rain", "the sun"]).result()
    drafts = [seeing(name)]
    if name == "gemma4":
        drafts.append(write_model(tmp_path / "a", DRAFTING["gemma4-assistant"], as_type("Q8_0")))
    for draft in drafts:
        with Model.load(seeing(name), draft=draft, batch_size=20) as model:
            found = model.chat(ASKED, **options).result()
            again = model.chat(ASKED, images=PICTURES, choices=["the rain", "the sun"]).result()
        assert found.drafted_tokens and found.logprobs == expected.logprobs
        assert again.choice_probabilities == choice.choice_probabilities
    force_sketch(monkeypatch)
    with Model.load(seeing(name)) as model:
        assert model.chat(ASKED, **options).result().logprobs == expected.logprobs


def test_others_go_on_while_a_picture_is_encoded_and_it_can_be_aborted(seeing, monkeypatch):
    is_encoding, may_go_on, run = threading.Event(), threading.Event(), StagedProgram.run

    def held(self, inputs, media, cancelled, advance=float):
        return run(self, inputs, media, cancelled, lambda _: (is_encoding.set(), may_go_on.wait()))

    monkeypatch.setattr(StagedProgram, "run", held)
    with Model.load(seeing("qwen3")) as model, ThreadPoolExecutor(1) as thread:
        stream = model.chat(ASKED, images=PICTURES)
        waiting = thread.submit(stream.result)
        assert is_encoding.wait(60)
        assert model._loaded.device.memory._lent()
        assert len(model.chat("hi", max_tokens=5, ignore_eos=True).result().token_ids) == 5
        stream.abort()
        may_go_on.set()
        assert waiting.result().finish_reason == "abort"
        assert not model._loaded.device.memory._lent()


def test_memory_grows_as_the_patches_do_and_is_checked(seeing, monkeypatch):
    with Model.load(seeing("qwen3")) as model:
        encoder, _ = model._loaded.sight.load()
        small, large = (StagedProgram.bytes_needed(encoder.tower, n) for n in (4096, 65536))
        assert 8 * small < large < 16 * small
        monkeypatch.setattr(memory, "free_memory", lambda: memory.RESERVE + (40 << 20))
        with pytest.raises(JModelsError, match=r"4096 tokens needs .* lower --image-tokens"):
            model.chat(ASKED, images=[drawn(512, 512)]).result()
        assert model.chat(ASKED, images=PICTURES, max_tokens=1).result().token_ids
