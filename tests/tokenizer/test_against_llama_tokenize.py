"""Every splitter and scheme against llama.cpp, on public vocabularies under other names."""

import json

import pytest
from gguf import GGUFWriter, TokenType

from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.tokenizer import Tokenizer
from jmodels_cli.tokenizer.byte_level import SPLITTERS
from support import llama_cpp, shared_file, vocabulary_cases

AWKWARD = "It'S camelCase/\n\n\n 12345 </s> <|end|> \n x"
MARKS = " cafe\u0301s \u0915\u093f\u0924\u093e\u092c"
FIRST_NAMES = {splitter: pre for pre, splitter in reversed(SPLITTERS.items())}.values()
# Merges across each place where two splitters disagree, since GPT-2's own never cross them.
CROSSING = ["t '", "' S", "l C", "/ Ċ", "e Ì", "ģ s", "ķ à"]


def pieces_of(name):
    keys = GGUFFile(shared_file(f"vocab/ggml-vocab-{name}.gguf")).metadata.section("tokenizer.ggml")
    return keys, keys.strings("tokens"), keys.numbers("token_type", None).tolist()


def write_vocabulary(path, model, pre, pieces, types, merges):
    writer = GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(pieces)
    writer.add_token_types(types + [int(TokenType.NORMAL)] * (len(pieces) - len(types)))
    writer.add_token_merges(merges)
    writer.add_bos_token_id(1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def checked_tokenizer(path, tmp_path, marks=MARKS):
    text = "".join(text for text, _ in vocabulary_cases("gpt-2")) + AWKWARD + marks
    (tmp_path / "text").write_bytes(text.encode())
    options = "--ids", "--log-disable", "--no-escape", "-f", tmp_path / "text"
    tokenizer = Tokenizer(GGUFFile(path).metadata)
    theirs = json.loads(llama_cpp("llama-tokenize", "-m", path, *options))
    assert tokenizer.encode(text, special=True) == theirs
    return tokenizer


@pytest.mark.parametrize("pre", FIRST_NAMES)
def test_splitters(tmp_path, pre):
    keys, pieces, types = pieces_of("gpt-2")
    crossing = [merge.encode() for merge in CROSSING]
    pieces = list(dict.fromkeys(pieces + [merge.replace(b" ", b"") for merge in crossing]))
    merges = list(dict.fromkeys(crossing + keys.strings("merges")))
    path = write_vocabulary(tmp_path / "v", "gpt2", pre, pieces, types, merges)
    # conda-forge's llama.cpp cuts words at a mark in these two, against their tokenizer.json.
    checked_tokenizer(path, tmp_path, "" if pre in ("gpt-4o", "tekken") else MARKS)


def test_gemma4(tmp_path):
    _, pieces, types = pieces_of("llama-spm")
    known = set(pieces)
    merges = [
        piece[:cut] + b" " + piece[cut:]
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in known and piece[cut:] in known
    ]
    pieces += [b"\n", b"\n\n\n", b"<turn|>", b"<|tool_response>"]
    types[2] = int(TokenType.NORMAL)  # </s>
    path = write_vocabulary(tmp_path / "v", "gemma4", "gemma4", pieces, types, merges)
    tokenizer = checked_tokenizer(path, tmp_path)
    assert tokenizer.vocabulary.ends == {32002, 32003}
    assert tokenizer.decode(tokenizer.encode(AWKWARD)) == AWKWARD


def test_phi3s_control_tokens_take_the_spaces_after_them(tmp_path):
    checked_tokenizer(shared_file("vocab/ggml-vocab-phi-3.gguf"), tmp_path)
