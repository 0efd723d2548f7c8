"""Every splitter and scheme gives the tokens that llama.cpp gives."""

import json
import random

import pytest

from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.tokenizer import Tokenizer
from jmodels_cli.tokenizer.bpe import CHUNK, SPLITTERS
from support import llama_cpp, vocabulary_cases

AWKWARD = "It'S camelCase/\n\n\n 12345 </s> <|end|> \n x zyzzyva (f)"
MARKS = " cafe\u0301s \u0915\u093f\u0924\u093e\u092c"
LONG_WORD = " " + "".join(random.Random(0).choices("aeinst", k=2 * CHUNK + 9))
FIRST_NAMES = {splitter: pre for pre, splitter in reversed(SPLITTERS.items())}.values()
# conda-forge's llama.cpp is older than this name. test_unicode.py checks it against `tokenizers`.
TOO_NEW = "granite-embed-multi-97m"


def checked_tokenizer(path, tmp_path, marks=MARKS):
    text = "".join(text for text, _ in vocabulary_cases("gpt-2")) + AWKWARD + LONG_WORD + marks
    (tmp_path / "text").write_bytes(text.encode())
    options = "--ids", "--log-disable", "--no-escape", "-f", tmp_path / "text"
    tokenizer = Tokenizer(GGUFFile(path).metadata)
    theirs = json.loads(llama_cpp("llama-tokenize", "-m", path, *options))
    assert tokenizer.encode(text, special=True) == theirs
    return tokenizer


@pytest.mark.parametrize("pre", [pre for pre in FIRST_NAMES if pre != TOO_NEW])
@pytest.mark.slow
def test_splitters(vocabulary, tmp_path, pre):
    # conda-forge's llama.cpp cuts words at a mark in these two, against their tokenizer.json.
    marks = "" if pre in ("gpt-4o", "tekken") else MARKS
    checked_tokenizer(vocabulary(pre, built=True), tmp_path, marks)


def test_gemma4(vocabulary, tmp_path):
    assert checked_tokenizer(vocabulary("gemma4"), tmp_path).vocabulary.ends == {32002, 32003}


def test_phi3s_control_tokens_take_the_spaces_after_them(vocabulary, tmp_path):
    checked_tokenizer(vocabulary("phi-3"), tmp_path)
