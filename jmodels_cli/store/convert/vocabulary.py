"""From transformers' tokenizer.json to GGUF's tokenizer keys."""

import logging
import re
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from jmodels_cli.errors import JModelsError, check_integer
from jmodels_cli.files.reader import MAX_STRINGS
from jmodels_cli.files.safetensors import read_json
from jmodels_cli.store.convert.config import Config
from jmodels_cli.tokenizer.bpe import BYTE_PIECE, DIGIT, GPT2_WORDS, SPACE, SPLITTERS

# Some models leave `special` off tokens that no user's text should ever produce.
_LOOKS_LIKE_CONTROL = re.compile(r"<\|.*\|>|<unused\d+>|<pad>|<mask>")


def add_vocabulary(writer: GGUFWriter, folder: Path, config: Config, rows: int) -> int:
    """Returns its size, which is at most the `rows` of the embeddings."""
    tokenizer = read_json(folder / "tokenizer.json")
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise JModelsError(f"unknown tokenizer {model['type']!r}; jmodels converts BPE tokenizers")
    # Embeddings may have spare rows, and a tokenizer may have tokens with no row (for images).
    size = config.values.get("vocab_size", len(model["vocab"]))
    check_integer("vocab_size in config.json", size, 1, min(rows, MAX_STRINGS))
    pieces, types = _pieces(tokenizer, size)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]

    if model.get("byte_fallback"):
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(_scores(pieces, merges))
        writer.add_add_space_prefix(_adds_space(tokenizer))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter_name(tokenizer))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_token_list(pieces)
    writer.add_token_types(types)

    # It warns about templates for pairs of texts, which no language model uses.
    logging.getLogger("gguf.vocab").setLevel(logging.ERROR)
    special = SpecialVocab(folder, n_vocab=size)
    if isinstance(special.chat_template, str):  # as Windows saves chat_template.jinja
        special.chat_template = special.chat_template.removeprefix("\N{BYTE ORDER MARK}")
    special.add_special_token.setdefault("bos", False)
    # A turn's end is often named only here, beside the end of the text.
    ends = read_json(folder / "generation_config.json", optional=True).get("eos_token_id")
    if isinstance(ends, list):
        others = [end for end in ends if end != special.special_token_ids.get("eos")]
        special.special_token_ids.update(zip(("eot", "eom"), reversed(others), strict=False))
    special.add_to_gguf(writer, quiet=True)
    return len(pieces)


def _pieces(tokenizer: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    model = tokenizer["model"]
    entries = {token: (piece, TokenType.NORMAL) for piece, token in model["vocab"].items()}
    for added in tokenizer.get("added_tokens", []):
        piece = added["content"]
        if added["special"] or _LOOKS_LIKE_CONTROL.fullmatch(piece):
            entries[added["id"]] = piece, TokenType.CONTROL
        else:
            # These are matched in the raw text, where a space is still a space.
            entries[added["id"]] = piece.replace(SPACE, " "), TokenType.USER_DEFINED
    if model.get("byte_fallback"):
        for piece, token in model["vocab"].items():
            if piece == model.get("unk_token"):
                entries[token] = piece, TokenType.UNKNOWN
            elif BYTE_PIECE.fullmatch(piece.encode()):
                entries[token] = piece, TokenType.BYTE
    ordered = [entries.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]
    return [piece for piece, _ in ordered], [kind for _, kind in ordered]


def _scores(pieces: list[str], merges: list[list[str]]) -> list[float]:
    """tokenizer.json lists SentencePiece's merges by the score of the piece that they make."""
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(piece, len(merges))) for piece in pieces]


def _steps(tokenizer: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    step = tokenizer.get(stage)
    return step.get("normalizers", step.get("pretokenizers", [step])) if step else []


def _adds_space(tokenizer: dict[str, Any]) -> bool:
    return any(
        step["type"] == "Prepend"
        or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer")
    )


def _splitter_name(tokenizer: dict[str, Any]) -> str:
    patterns = []
    for step in _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer"):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            patterns += [GPT2_WORDS] * step.get("use_regex", True)
        elif step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(DIGIT)
        elif step["type"] != "NFC":  # GGUF has no normalizer, and most text is in that form
            patterns.append(step.get("pattern", {}).get("Regex"))
    whole_words = tokenizer["model"].get("ignore_merges", False)
    for name, splitter in SPLITTERS.items():
        if (splitter.patterns, splitter.whole_words) == (tuple(patterns), whole_words):
            return name
    raise JModelsError("unknown tokenizer: tokenizer.json splits words in a way that jmodels lacks")
