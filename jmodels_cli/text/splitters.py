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
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3_WORDS = (
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_TEKKEN_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)

_LLAMA3 = Splitter((_LLAMA3_WORDS,), whole_words=True, adds_bos=True)
_TEKKEN = Splitter((_TEKKEN_WORDS,), whole_words=True, adds_bos=True)

SPLITTERS = {
    "gpt-2": Splitter((GPT2_WORDS,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitter((DIGIT, GPT2_WORDS))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Splitter((_LLAMA3_WORDS,))),
    **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
    "default": Splitter((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", r"[0-9]{3}")),
}
