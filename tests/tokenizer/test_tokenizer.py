import json
import random
from functools import cache

import pytest

from jmodels_cli import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.tokenizer import Tokenizer, sentencepiece
from jmodels_cli.tokenizer.vocabulary import SpecialTokens, unescape
from support import SHARED_VOCABULARIES, jmodels, shared_file, vocabulary_cases, vocabulary_file

VOCABULARIES = [*SHARED_VOCABULARIES, "llama-bpe", "qwen2", "qwen35", "gemma-4"]


@cache
def tokenizer_of(name):
    return Tokenizer(GGUFFile(vocabulary_file(name)).metadata)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_llama_cpps_cases(name):
    for text, ids in vocabulary_cases(name):
        assert tokenizer_of(name).encode(text, bos=False) == ids, text
        assert tokenizer_of(name).decode(ids) == text


@pytest.mark.parametrize("name", VOCABULARIES)
def test_any_text_comes_back(name):
    generator = random.Random(0)
    alphabet = " \t\r\n\0'sthe019.<|>/é中\u0301\U0001f600\U0010ffff"
    for _ in range(200):
        text = "".join(generator.choices(alphabet, k=generator.randrange(30)))
        assert tokenizer_of(name).decode(tokenizer_of(name).encode(text)) == text


@pytest.mark.parametrize("character", "a \n")
@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_a_long_run_of_one_character(name, character):
    """At this length a quadratic merge loop would never finish."""
    text = character * 100_000
    assert tokenizer_of(name).decode(tokenizer_of(name).encode(text)) == text


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "gemma-4"])
def test_cutting_a_long_text_into_words_changes_no_token(name, monkeypatch):
    generator, tokenizer = random.Random(0), tokenizer_of(name)
    spellings = [tokenizer.vocabulary.spelling(t) for t in range(len(tokenizer.vocabulary))]
    spanning = [piece for piece in spellings if "\u2581" in piece.lstrip("\u2581")]
    words = [*generator.sample(spellings, 50), *spanning[:50], " ", "  ", "\n", "\u2581", "\\", "]"]
    texts = ["".join(generator.choices(words, k=300)) for _ in range(10)]
    texts += [text for text, _ in vocabulary_cases(name)]
    whole = list(map(tokenizer.encode, texts))
    monkeypatch.setattr(sentencepiece, "LONG_TEXT", 0)
    assert list(map(tokenizer.encode, texts)) == whole


def test_exactly_one_bos_and_only_where_wanted():
    llama = tokenizer_of("llama-spm")
    assert llama.encode("Hello") == llama.encode("<s>Hello", special=True) == [1, 15043]
    assert llama.encode("") == [1]
    assert tokenizer_of("gpt-2").encode("Hello") == [15496]


def test_control_tokens_are_parsed_only_on_request():
    gpt2 = tokenizer_of("gpt-2")
    assert 50256 not in gpt2.encode("a<|endoftext|>b")
    assert gpt2.encode("a<|endoftext|>b", special=True) == [64, 50256, 65]


def test_the_longest_spelling_wins_and_escaping_hides_all():
    specials = SpecialTokens({"\n": 1, "\n\n": 2, "<a>": 3, "<a><b>": 4, "a><": 5}, set())
    text = "x\n\n\n<a><b><a>\n"
    assert list(specials.split(text)) == ["x", 2, 1, 4, 3, 1]
    assert [unescape(part) for part in specials.split(specials.escape(text))] == [text]


def test_bad_input():
    with pytest.raises(JModelsError, match="UTF-8"):
        tokenizer_of("gpt-2").encode("a\udc80")
    with pytest.raises(JModelsError, match="not a token id"):
        tokenizer_of("gpt-2").decode([-1])


def test_the_command_needs_only_a_vocabulary():
    path = shared_file("vocab/ggml-vocab-llama-spm.gguf")
    assert json.loads(jmodels("tokenize", path, "Hello").stdout) == [1, 15043]
    assert json.loads(jmodels("tokenize", path, "--no-bos", stdin=b"Hello").stdout) == [15043]
