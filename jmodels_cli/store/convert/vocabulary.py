"""Translates a folder's tokenizer, template and settings for sampling into GGUF's keys."""

import logging
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from jmodels_cli.errors import JModelsError, check_integer
from jmodels_cli.files.gguf_file import MAX_STRINGS
from jmodels_cli.files.metadata import MAX_SIZE
from jmodels_cli.files.parts import check_companion, configured_template, read_json
from jmodels_cli.store.convert import encoders
from jmodels_cli.store.convert.keys import Config
from jmodels_cli.tokenizer.bpe import BYTE_PIECE, DIGIT, GPT2_WORDS, SPLITTERS
from jmodels_cli.tokenizer.scheme import SPACE
from jmodels_cli.tokenizer.vocabulary import NO_EDGES

SAMPLING: dict[str, tuple[str, Any]] = {
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
}


def add_vocabulary(writer: GGUFWriter, folder: Path, config: Config, rows: int) -> int:
    """Adds the tokenizer's keys, and returns the number of tokens, which is at most `rows`."""
    tokenizer = read_json(folder / "tokenizer.json")
    model = tokenizer["model"]
    is_encoder = config.architecture == "bert"
    if model.get("type", "BPE") != "BPE" and not is_encoder:
        raise JModelsError(f"unknown tokenizer {model['type']!r}; jmodels converts BPE tokenizers")
    # Embeddings may have spare rows, and a tokenizer may have tokens with no row (for images).
    size = config.values.get("vocab_size", len(model["vocab"]))
    check_integer("vocab_size in config.json", size, 1, min(rows, MAX_STRINGS))
    # Training scripts add tokens and their rows, and often leave `vocab_size` as it was.
    added = tokenizer.get("added_tokens", [])
    counts = [len(model["vocab"]), *(entry["id"] + 1 for entry in added)]
    size = max(size, *(min(count, rows, MAX_STRINGS) for count in counts))
    for rule in vars(NO_EDGES):
        if ids := [entry["id"] for entry in added if entry.get(rule) and 0 <= entry["id"] < size]:
            writer.add_array(f"tokenizer.ggml.{rule}_token_ids", ids)
    if any(step["type"] == "NFC" for step in _steps(tokenizer, "normalizer")):
        writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
    if is_encoder and "merges" not in model:
        steps = _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer")
        encoders.add_subwords(writer, folder, tokenizer, steps, size)
        return int(size)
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
    if is_encoder:
        encoders.add_frame(writer, tokenizer, size)
        return len(pieces)

    # The gguf package warns about templates for pairs of texts, which no language model uses.
    logging.getLogger("gguf.vocab").setLevel(logging.ERROR)
    special = SpecialVocab(folder, n_vocab=size)
    for key, value in overrides(folder).items():
        if key == "chat_template":
            special.chat_template = value
        else:
            getattr(writer, f"add_sampling_{key}")(value)
    named = special.chat_template
    if isinstance(named, list) and all(entry["name"] != "default" for entry in named):
        special.chat_template = str(configured_template(folder / "tokenizer_config.json"))
    if isinstance(special.chat_template, str):  # Windows may have saved it with a BOM.
        special.chat_template = special.chat_template.removeprefix("\N{BYTE ORDER MARK}")
    special.add_special_token.setdefault("bos", False)
    # A turn's end is often named only here, beside the end of the text.
    ends = read_json(folder / "generation_config.json", optional=True).get("eos_token_id")
    if isinstance(ends, list):
        others = [end for end in ends if end != special.special_token_ids.get("eos")]
        special.special_token_ids.update(zip(("eot", "eom"), reversed(others), strict=False))
    special.add_to_gguf(writer, quiet=True)
    return len(pieces)


def overrides(folder: Path) -> dict[str, Any]:
    """Returns what transformers would take from a folder, and the gguf package does not: the
    settings for sampling, and a template in its own file that replaces the tokenizer's."""
    settings = read_json(folder / "generation_config.json", optional=True)
    found = {}
    samples = settings.get("do_sample") is not False
    for theirs, (ours, kind) in SAMPLING.items():
        value = settings.get(theirs)
        if samples and isinstance(value, int | float) and 0 <= value <= MAX_SIZE:
            found[ours] = kind(value)
    template = folder / "chat_template.jinja"
    config = folder / "tokenizer_config.json"
    if template.exists() and "chat_template" in read_json(config, optional=True):
        check_companion(template)
        found["chat_template"] = template.read_text("utf-8")
    return found


def _pieces(tokenizer: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    model = tokenizer["model"]
    entries = {token: (piece, TokenType.NORMAL) for piece, token in model["vocab"].items()}
    for added in tokenizer.get("added_tokens", []):
        piece = added["content"]
        if added["special"]:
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
    """Recovers SentencePiece's scores, by which tokenizer.json orders its merges."""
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
    """Returns GGUF's name for the way that tokenizer.json splits words."""
    patterns = []
    for step in _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer"):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            if step.get("use_regex", True):
                patterns.append(GPT2_WORDS)
        elif step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(DIGIT)
        elif step["type"] != "NFC":
            patterns.append(step.get("pattern", {}).get("Regex"))
    whole_words = tokenizer["model"].get("ignore_merges", False)
    for name, splitter in SPLITTERS.items():
        if (splitter.patterns, splitter.whole_words) == (tuple(patterns), whole_words):
            return name
    raise JModelsError("unknown tokenizer: tokenizer.json splits words in a way that jmodels lacks")
