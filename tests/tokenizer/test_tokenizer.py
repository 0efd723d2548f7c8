import itertools
import json
import random

import pytest

from jmodels_cli import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.tokenizer import ALWAYS_COUNTED, ContextError, Tokenizer, bpe
from jmodels_cli.tokenizer.vocabulary import LONG_TEXT, SpecialTokens, unescape
from support import SHARED_VOCABULARIES, invoke, shared_file, vocabulary_cases, vocabulary_file

VOCABULARIES = [*SHARED_VOCABULARIES, "llama-bpe", "qwen2", "qwen35", "gemma4"]


@pytest.mark.parametrize("name", SHARED_VOCABULARIES)
def test_llama_cpps_cases(tokenizer_of, name):
    for text, ids in vocabulary_cases(name):
        assert tokenizer_of(name).encode(text, bos=False) == ids, text
        assert tokenizer_of(name).decode(ids) == text


def test_llama_cpps_cases_for_wordpiece():
    tokenizer = Tokenizer(GGUFFile(vocabulary_file("bert-bge")).metadata)
    for text, ids in vocabulary_cases("bert-bge"):
        assert tokenizer.encode(text, bos=False) == ids, text
    assert tokenizer.encode("[SEP]") == [101, 1031, 19802, 1033, 102]
    assert tokenizer.decode(tokenizer.encode("Unaffable caf\xe9")) == "unaffable cafe"


@pytest.mark.parametrize("name", VOCABULARIES)
def test_any_text_comes_back(tokenizer_of, name):
    generator = random.Random(0)
    alphabet = " \t\r\n\0'sthe019.<|>/é中\u0301\U0001f600\U0010ffff"
    for _ in range(200):
        text = "".join(generator.choices(alphabet, k=generator.randrange(30)))
        assert tokenizer_of(name).decode(tokenizer_of(name).encode(text)) == text


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm", "gemma4"])
def test_merging_a_word_in_chunks_changes_no_token(tokenizer_of, name, monkeypatch):
    generator, tokenizer = random.Random(0), tokenizer_of(name)
    alphabets = (
        "a",
        " ",
        "\n",
        "-=",
        "ab",
        "aeinst",
        "0",
        "é中",
        ["inter", "nation", "al", "ization"],
    )
    texts = ["".join(generator.choices(letters, k=300)) for letters in alphabets]
    whole = list(map(tokenizer.encode, texts))
    for chunk in 1, 2, 7:
        monkeypatch.setattr(bpe, "CHUNK", chunk)
        assert list(map(tokenizer.encode, texts)) == whole


def letters(alphabet, count):
    return random.Random(0).randbytes(count).translate((alphabet * 256)[:256]).decode()


HUGE = {
    "one letter": lambda: "a" * 2_000_000,
    "one word": lambda: letters(b"abcdefghijklmnopqrstuvwxyz", 2_000_000),
    "short words": lambda: letters(b"abcdefgh \n", 2_000_000),
    "spaces": lambda: " " * 2_000_000,
    "special tokens": lambda: "<|endoftext|><s>x" * 120_000,
    "near misses": lambda: "<|" * 1_000_000,
}


@pytest.mark.parametrize("kind", HUGE)
@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "gemma4"])
def test_little_of_a_huge_prompt_is_merged_before_it_is_refused(
    tokenizer_of, name, kind, monkeypatch
):
    merged, merge = [], bpe._merge
    monkeypatch.setattr(bpe, "_merge", lambda text, rank: merged.append(text) or merge(text, rank))
    with pytest.raises(ContextError, match=r"more than 4196 tokens.* 100$"):
        tokenizer_of(name).encode(HUGE[kind](), special=True, ctx_size=100)
    assert 0 < sum(map(len, merged)) < 30_000


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama-spm", " " * 2_000_000),
        ("phi-3", "<|end|>" + " " * 2_000_000),
        ("gpt-2", "-" * 2**21),
    ],
    ids=["spaces", "swallowed spaces", "dashes"],
)
def test_a_huge_text_that_just_fits_is_not_refused(tokenizer_of, name, text):
    tokens = tokenizer_of(name).encode(text, special=True)
    assert tokenizer_of(name).encode(text, special=True, ctx_size=len(tokens)) == tokens


def test_a_modest_excess_is_counted_in_full(tokenizer_of):
    for count, ctx_size in (ALWAYS_COUNTED // 2, 10), (160_000, 1 << 17):
        assert len(tokenizer_of("gpt-2").encode(" a" * count, ctx_size=ctx_size)) == count


def test_ids_are_counted_before_they_are_checked(tokenizer_of):
    with pytest.raises(ContextError, match=r"has 2000000 tokens.* 100$"):
        tokenizer_of("gpt-2").checked([None] * 2_000_000, 100)
    with pytest.raises(ContextError, match="more than"):
        tokenizer_of("gpt-2").checked(itertools.count(), 100)
    assert tokenizer_of("gpt-2").checked(iter(range(100)), 100) == list(range(100))


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "gemma4"])
def test_cutting_a_long_text_into_words_changes_no_token(tokenizer_of, name, monkeypatch):
    generator, tokenizer = random.Random(0), tokenizer_of(name)
    spellings = [tokenizer.vocabulary.spelling(t) for t in range(len(tokenizer.vocabulary))]
    spanning = [piece for piece in spellings if "\u2581" in piece.lstrip("\u2581")]
    words = [*generator.sample(spellings, 50), *spanning[:50], " ", "  ", "\n", "\u2581", "\\", "]"]
    texts = ["".join(generator.choices(words, k=300)) for _ in range(10)]
    texts += [text for text, _ in vocabulary_cases("llama-spm")]
    whole = list(map(tokenizer.encode, texts))
    monkeypatch.setattr(bpe, "LONG_TEXT", 0)
    assert list(map(tokenizer.encode, texts)) == whole


def test_exactly_one_bos_and_only_where_wanted(tokenizer_of):
    llama = tokenizer_of("llama-spm")
    assert llama.encode("Hello") == llama.encode("<s>Hello", special=True) == [1, 15043]
    assert llama.encode("") == [1]
    assert tokenizer_of("gpt-2").encode("Hello") == [15496]


def test_control_tokens_are_parsed_only_on_request(tokenizer_of):
    gpt2 = tokenizer_of("gpt-2")
    assert 50256 not in gpt2.encode("a<|endoftext|>b")
    assert gpt2.encode("a<|endoftext|>b", special=True) == [64, 50256, 65]


@pytest.mark.parametrize("start", ["x", "x" * LONG_TEXT], ids=["short", "long"])
def test_the_longest_spelling_wins_and_escaping_hides_all(start):
    specials = SpecialTokens({"\n": 1, "\n\n": 2, "<a>": 3, "<a><b>": 4, "a><": 5, "<]>": 6})
    text = start + "\n\n\n<a><b><a><]>\n"
    assert list(specials.split(text)) == [start, 2, 1, 4, 3, 6, 1]
    assert [unescape(part)[0] for part in specials.split(specials.escape(text))] == [text]


def test_bad_input(tokenizer_of):
    assert tokenizer_of("gpt-2").encode("a\ud83d") == tokenizer_of("gpt-2").encode("a\ufffd")
    with pytest.raises(JModelsError, match="not a token id"):
        tokenizer_of("gpt-2").decode([-1])


def test_the_command_needs_only_a_vocabulary():
    path = shared_file("vocab/ggml-vocab-llama-spm.gguf")
    assert json.loads(invoke("tokenize", path, "Hello").stdout) == [1, 15043]
    assert json.loads(invoke("tokenize", path, "--no-bos", stdin=b"Hello").stdout) == [15043]
