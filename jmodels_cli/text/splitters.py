"""How each family of byte-level BPE cuts text into words, by GGUF's `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is a token, whatever the merges
    adds_bos: bool = False


# Patterns are spelled as in each family's tokenizer.json, by which `convert` recognizes them.
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOL, _THREE_DIGITS = r"[^\s\p{L}\p{N}]", r"\p{N}{1,3}"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"


def _words(letter: str, symbol: str, number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}{letter}+|{number}| ?{symbol}+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, number: str) -> str:
    return (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{number}"
        rf"| ?{_SYMBOL}+[\r\n/]*|{_SPACES}"
    )


_LLAMA3_WORDS = _words(r"\p{L}", _SYMBOL, _THREE_DIGITS)
_LLAMA3 = Splitter((_LLAMA3_WORDS,), whole_words=True, adds_bos=True)
_QWEN2 = Splitter((_words(r"\p{L}", _SYMBOL, DIGIT),))
_TEKKEN = Splitter((_cased_words("", DIGIT),), whole_words=True, adds_bos=True)

SPLITTERS = {
    "gpt-2": Splitter((GPT2_WORDS,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitter((DIGIT, GPT2_WORDS))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": Splitter((_words(r"[\p{L}\p{M}]", r"[^\s\p{L}\p{M}\p{N}]", DIGIT),)),
    "gpt-4o": Splitter((_cased_words(f"{_CONTRACTION}?", _THREE_DIGITS),)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Splitter((_LLAMA3_WORDS,))),
    **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
    "default": Splitter((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", r"[0-9]{3}")),
}
