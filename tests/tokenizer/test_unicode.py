"""Tokens do not depend on the Unicode version of Python or `regex`, and are transformers' own."""

import importlib.util
import random
import re
import unicodedata

import pytest
import regex

from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.tokenizer import Tokenizer, unicode
from jmodels_cli.tokenizer.bpe import SPLITTERS, ByteLevel
from jmodels_cli.tokenizer.scheme import SPACE
from jmodels_cli.tokenizer.subwords import WordPiece
from jmodels_cli.tokenizer.unicode_tables import CATEGORIES
from jmodels_cli.tokenizer.vocabulary import Vocabulary
from support import require, vocabulary_file

# The other planes are empty, or hold only Han characters and private ones.
CODES = [*range(0xD800), *range(0xE000, 0x20000), *range(0x20000, 0x110000, 997)]
CHARACTERS = [*map(chr, CODES), *map(chr, range(0xE0000, 0xE0200))]
FIRST_NAMES = {splitter: pre for pre, splitter in reversed(SPLITTERS.items())}.values()


@pytest.fixture(scope="module")
def tokenizers():
    require(importlib.util.find_spec("tokenizers"), "needs tokenizers")
    return importlib.import_module("tokenizers")


def scheme(kind, values):
    keys = Metadata({"tokens": [b"?"], "merges": [], "unknown_token_id": 0} | values)
    return kind(keys, Vocabulary(keys))


def mixed_texts(common):
    """Puts every character among some that rules care about."""
    rng = random.Random(0)
    shuffled = rng.sample(CHARACTERS, len(CHARACTERS))
    for start in range(0, len(shuffled), 50):
        yield "".join(c + rng.choice(common) for c in shuffled[start : start + 50])


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("a\u2e53a", [100]),  # It is punctuation from Unicode 14 on,
        ("a\u0898a", [100]),  # and this an accent,
        ("a\u0890a", [100]),  # and this invisible.
        ("a\u2e42a", [1037, 100, 1037]),
        ("a\u1734a", [9779]),  # From Unicode 14 on it is not an accent.
    ],
)
def test_wordpiece_on_characters_that_pythons_disagree_on(text, ids):
    tokenizer = Tokenizer(GGUFFile(vocabulary_file("bert-bge")).metadata)
    assert tokenizer.encode(text, bos=False) == ids


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [
        ("gpt-2", "a\u1c89b", ["a\u1c89b"]),  # It is a letter from Unicode 16 on,
        ("gpt-2", "a\u088fb", ["a", "\u088f", "b"]),  # and this from 17 on.
        ("gpt-4o", "A\u0295Ab", ["A\u0295", "Ab"]),  # It is a small letter up to 16.
    ],
)
def test_splitters_on_characters_that_versions_of_regex_disagree_on(pre, text, words):
    assert list(scheme(ByteLevel, {"pre": pre})._words(text)) == words


def test_regex_finds_our_categories_in_a_text_with_stand_ins():
    seen = unicode.with_stand_ins("".join(CHARACTERS))
    ours = list(map(unicode.category, CHARACTERS))
    for name in CATEGORIES:
        found = [match.start() for match in regex.finditer(rf"\p{{{name}}}", seen)]
        assert found == [at for at, category in enumerate(ours) if category == name]


def test_splitters_use_only_categories_that_we_have_tables_for():
    patterns = "".join(p for splitter in SPLITTERS.values() for p in splitter.patterns)
    assert set(re.findall(r"\\[pP]\{(.*?)\}", patterns)) <= {"L", *CATEGORIES}
    assert not re.search(r"\\[bBdDwWX]", patterns)


def test_this_python_knows_every_character_that_it_has_to_decompose():
    assert "Cn" not in map(unicodedata.category, filter(unicode._nfd_role, CHARACTERS))


def test_graphemes_are_unicodes():
    rng = random.Random(0)
    alphabet = "ae\r\n\t\u0301\u093e\u0600\u200b\u200d\uff9e\uff76\U0001f3fb"
    for _ in range(2000):
        text = "".join(rng.choices(alphabet, k=rng.randrange(6)))
        assert list(unicode.graphemes(text)) == regex.findall(r"\X", text)


@pytest.mark.slow
@pytest.mark.parametrize("pre", FIRST_NAMES)
def test_splitters_cut_as_tokenizers_does(tokenizers, pre):
    steps = tokenizers.pre_tokenizers
    patterns = map(tokenizers.Regex, SPLITTERS[pre].patterns)
    theirs = steps.Sequence([steps.Split(pattern, "isolated") for pattern in patterns])
    ours = scheme(ByteLevel, {"pre": pre})
    for text in mixed_texts(["", "", "a", "A", "1", " ", "'", "'s", "!", "\n", "\u0301"]):
        assert list(ours._words(text)) == [word for word, _ in theirs.pre_tokenize_str(text)]


@pytest.mark.slow
@pytest.mark.parametrize("lowers", [False, True])
@pytest.mark.parametrize("strips", [False, True])
def test_wordpiece_normalizes_as_tokenizers_does(tokenizers, lowers, strips):
    normalize = tokenizers.normalizers.BertNormalizer(True, True, strips, lowers).normalize_str
    split = tokenizers.pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    ours = scheme(WordPiece, {"normalizer.lowercase": lowers, "normalizer.strip_accents": strips})
    for text in mixed_texts(["", "a", "\u03a3", SPACE, "\u0334", "\U0001d165", "\U0001d16d"]):
        assert list(ours._parts(text)) == [word for word, _ in split(normalize(text))]
