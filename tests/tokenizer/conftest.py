"""Vocabularies for every splitter and scheme. Those that ../shared lacks are built from others."""

from functools import cache

import pytest
from gguf import GGUFWriter, TokenType

from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.tokenizer import Tokenizer
from support import SHARED_VOCABULARIES, vocabulary_file

# These merges cross each place where two splitters disagree, which GPT-2's own never do.
CROSSING = ["t '", "' S", "l C", "/ Ċ", "e Ì", "ģ s", "ķ à", "3 4", "Ċ Ċ", "Ġ Ċ", "Ġ Ġ", "( f"]
# No merge makes these, so only the splitters that look whole words up can give them.
UNMERGED = ["Ġzyzzyva", "ĠcamelCase"]


def pieces_of(name):
    keys = GGUFFile(vocabulary_file(name)).metadata.section("tokenizer.ggml")
    return keys, keys.strings("tokens"), keys.numbers("token_type", None).tolist()


def byte_level():
    keys, pieces, types = pieces_of("gpt-2")
    crossing = [merge.encode() for merge in CROSSING]
    pieces += [text.replace(" ", "").encode() for text in CROSSING + UNMERGED]
    merges = crossing + keys.strings("merges")
    return "gpt2", list(dict.fromkeys(pieces)), types, list(dict.fromkeys(merges))


def gemma4():
    _, pieces, types = pieces_of("llama-spm")
    known = set(pieces)
    merges = [
        piece[:cut] + b" " + piece[cut:]
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in known and piece[cut:] in known
    ]
    types[2] = int(TokenType.NORMAL)  # Gemma 4's </s> is an ordinary piece.
    return "gemma4", [*pieces, b"\n", b"\n\n\n", b"<turn|>", b"<|tool_response>"], types, merges


@pytest.fixture(scope="session")
def vocabulary(tmp_path_factory):
    """vocabulary(name) is the path of a file for a public vocabulary, a splitter or `gemma4`."""

    @cache
    def make(name, built=False):
        if name in SHARED_VOCABULARIES and not built:
            return vocabulary_file(name)
        scheme, pieces, types, merges = gemma4() if name == "gemma4" else byte_level()
        path = tmp_path_factory.mktemp("vocabulary") / name
        writer = GGUFWriter(path, "llama")
        writer.add_tokenizer_model(scheme)
        writer.add_tokenizer_pre(name)
        writer.add_token_list(pieces)
        writer.add_token_types(types + [int(TokenType.NORMAL)] * (len(pieces) - len(types)))
        writer.add_token_merges(merges)
        writer.add_bos_token_id(types.index(TokenType.CONTROL))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return path

    return make


@pytest.fixture(scope="session")
def tokenizer_of(vocabulary):
    return cache(lambda name: Tokenizer(GGUFFile(vocabulary(name)).metadata))
