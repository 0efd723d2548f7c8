"""Prints jmodels_cli/tokenizer/unicode_tables.py, by trying each character on `tokenizers`."""

import struct
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable

import regex
import tokenizers
from tokenizers import normalizers, pre_tokenizers

EVERY_CHARACTER = "".join(
    chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000
)
HEADER = f'''\
"""Made by scripts/unicode_tables.py, with tokenizers {tokenizers.__version__}.

An entry is a code point in hex, a range `first-last`, or `first-last/2` for every second one.
"""
'''


def matching(pattern: str) -> set[str]:
    others = normalizers.Replace(tokenizers.Regex(pattern), "").normalize_str(EVERY_CHARACTER)
    return set(EVERY_CHARACTER) - set(others)


def categories() -> dict[str, set[str]]:
    names = "Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "P", "S"
    return {name: matching(rf"\p{{{name}}}") for name in names}


def bert_roles(assigned: set[str]) -> dict[str, set[str]]:
    def removed(cleans: bool, strips: bool) -> set[str]:
        normalize = normalizers.BertNormalizer(cleans, False, strips, False).normalize_str
        return {c for c in assigned if not normalize(c)}

    split = pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    return {
        "invisible": removed(cleans=True, strips=False),
        "accent": removed(cleans=False, strips=True),
        "punctuation": {c for c in assigned if len(split(f"a{c}a")) == 3},
    }


def changed_by_nfd(assigned: set[str]) -> set[str]:
    """Of all marks, U+0345 is sorted last and U+0334 first, so any other moves past one of them."""
    normalize = normalizers.NFD().normalize_str
    return {
        c for c in assigned if any(normalize(text) != text for text in (f"\u0345{c}", f"{c}\u0334"))
    }


def grapheme_roles(assigned: set[str]) -> dict[str, set[str]]:
    """`tokenizers` replaces a whole grapheme if a rule of SentencePiece's matches its start. So one
    rule, from a to b, shows what joins a letter. It cannot show controls, which `regex` gives."""
    trie = [0] * 256
    trie[ord("a")] = ord("a") | 1 << 8 | 1 << 10  # It has a leaf, at an offset of 1.
    trie[ord("a") ^ 1] = 1 << 31
    rules = struct.pack("<257I", 4 * len(trie), *trie) + b"b\0"
    normalize = normalizers.Precompiled(rules).normalize_str
    return {
        "extend": {c for c in EVERY_CHARACTER if normalize(f"a{c}") == "b"},
        "prepend": {c for c in assigned if normalize(f"{c}a\u0301") == f"{c}b\u0301"},
        "control": assigned & {*regex.findall(r"[\p{GCB=Control}\r\n]", EVERY_CHARACTER)},
    }


def lower_case(assigned: set[str]) -> list[str]:
    lower = normalizers.Lowercase().normalize_str
    by_distance = defaultdict(list)
    for character in sorted(assigned):
        if len(lowered := lower(character)) == 1 and lowered != character:
            by_distance[ord(lowered) - ord(character)].append(character)
    return [
        f"{entry}:{distance:x}"
        for distance, characters in by_distance.items()
        for entry in entries(characters)
    ]


def entries(characters: Iterable[str]) -> list[str]:
    runs: list[range] = []
    for code in sorted(map(ord, characters)):
        run = runs[-1] if runs else range(0)
        if run and code - run[-1] in ((1, 2) if len(run) == 1 else (run.step,)):
            runs[-1] = range(run.start, code + 1, code - run[-1])
        else:
            runs.append(range(code, code + 1))
    return [
        f"{run[0]:x}" + (f"-{run[-1]:x}" if len(run) > 1 else "") + ("/2" if run.step == 2 else "")
        for run in runs
    ]


def literal(words: list[str]) -> str:
    lines = textwrap.fill(" ".join(words), 100, break_on_hyphens=False)
    return f'"""\n{lines}\n"""'


def table(name: str, classes: dict[str, set[str]]) -> str:
    rows = (f'    "{key}": {literal(entries(members))},\n' for key, members in classes.items())
    return f"{name} = {{\n{''.join(rows)}}}\n"


def tables() -> str:
    assigned = matching(r"\P{Cn}")
    return "\n".join(
        [
            HEADER,
            table("CATEGORIES", categories()),
            table("BERT_ROLES", bert_roles(assigned)),
            table("NFD_ROLES", {"changes": changed_by_nfd(assigned)}),
            table("GRAPHEME_ROLES", grapheme_roles(assigned)),
            "# After each colon is the distance from a capital to its small letter.",
            f"LOWER_CASE = {literal(lower_case(set(EVERY_CHARACTER)))}\n",
        ]
    )


if __name__ == "__main__":
    sys.stdout.write(tables())
