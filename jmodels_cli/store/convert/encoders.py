"""What converting an encoder adds: its pooling, its tensors' names, and its two tokenizers."""

import base64
import re
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, PoolingType, TokenType

from jmodels_cli.errors import JModelsError, check_integer, check_text
from jmodels_cli.files.metadata import MAX_SIZE
from jmodels_cli.files.parts import MODULES_FILE, PROMPTS_FILE, load_json, read_json
from jmodels_cli.tokenizer.scheme import SPACE

# sentence-transformers has had two ways of writing each.
POOLINGS = {
    **dict.fromkeys(("mean", "mean_tokens"), PoolingType.MEAN),
    **dict.fromkeys(("cls", "cls_token"), PoolingType.CLS),
    "lasttoken": PoolingType.LAST,
}
# The first two are tables that readers compute, and the rest are heads for pretraining.
_LEFT_OUT = re.compile(r"embeddings\.(position|token_type)_ids$|^(cls|lm_head)\.")


def is_classifier(config: dict[str, Any]) -> bool:
    return any("SequenceClassification" in name for name in config.get("architectures", ()))


def tensor_name(name: str, has_classifier: bool) -> str | None:
    """Returns the name by which the gguf package knows a tensor, or None if it is not needed."""
    name = re.sub(r"^(bert|roberta)\.", "", name)
    if _LEFT_OUT.search(name) or (name.startswith("pooler.") and not has_classifier):
        return None
    # BERT's pooler and classifier do the work of the two layers in RoBERTa's classifier.
    name = re.sub(r"^classifier\.(?=weight|bias)", "classifier.out_proj.", name)
    name = name.replace("pooler.", "classifier.")
    return name.replace(".gamma", ".weight").replace(".beta", ".bias")


def token_limit(folder: Path, positions: int) -> int:
    """A model is often trained on fewer tokens than it has positions for."""
    limit = read_json(folder / "sentence_bert_config.json", optional=True).get("max_seq_length")
    limit = limit or read_json(folder / "tokenizer_config.json", optional=True).get(
        "model_max_length"
    )
    return check_integer("the model's limit on tokens", int(min(limit or positions, positions)), 1)


def pooling_file(folder: Path) -> Path | None:
    paths = _module_paths(folder)
    return folder / Path(paths["Pooling"]).name / "config.json" if "Pooling" in paths else None


def _module_paths(folder: Path) -> dict[str, str]:
    modules = load_json(folder / MODULES_FILE) if (folder / MODULES_FILE).exists() else []
    return {module["type"].rpartition(".")[2]: module["path"] for module in modules}


def add_pooling(writer: GGUFWriter, folder: Path, is_encoder: bool) -> None:
    """sentence-transformers takes the plain mean of an encoder that says nothing."""
    paths = _module_paths(folder)
    if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise JModelsError(
            f"jmodels cannot convert the model's {min(others)} module; use a GGUF file"
        )
    modes = ["mean"] if is_encoder else []
    settings = {}
    if path := pooling_file(folder):
        settings = read_json(path)
        prefix = "pooling_mode_"
        flags = [k.removeprefix(prefix) for k, v in settings.items() if k.startswith(prefix) and v]
        modes = settings.get("pooling_mode") or flags
        modes = [modes] if isinstance(modes, str) else modes
        if len(modes) != 1 or modes[0] not in POOLINGS:
            raise JModelsError(
                f"the model pools by {modes}; jmodels has the mean, CLS and last token"
            )
    if modes:
        writer.add_pooling_type(POOLINGS[modes[0]])
        writer.add_bool(f"{writer.arch}.normalize_embeddings", "Normalize" in paths)
        _add_prompts(writer, folder, settings.get("include_prompt", True))


def _add_prompts(writer: GGUFWriter, folder: Path, are_pooled: bool) -> None:
    """GGUF has no keys for sentence-transformers' prefixes or its cut, so these are our own."""
    settings = read_json(folder / PROMPTS_FILE, optional=True)
    given = settings.get("prompts") or {}
    prompts = {name: check_text("a prompt", text or "") for name, text in given.items()}
    default = settings.get("default_prompt_name")
    if default is not None and default not in prompts:
        raise JModelsError(f"{PROMPTS_FILE} has no prompt named {default!r}, which is its default")
    if not are_pooled and default and prompts[default]:
        raise JModelsError("the model leaves its prompt out of the pooling, which jmodels cannot")
    if are_pooled and any(prompts.values()):
        writer.add_array("embedding.prompt_names", list(prompts))
        writer.add_array("embedding.prompts", list(prompts.values()))
        writer.add_string("embedding.default_prompt_name", default or "")
    if size := settings.get("truncate_dim"):
        writer.add_uint32(
            "embedding.truncate_dim", check_integer("truncate_dim", size, 1, MAX_SIZE)
        )


def add_subwords(
    writer: GGUFWriter, folder: Path, tokenizer: dict[str, Any], steps: list[Any], size: int
) -> None:
    """Adds a WordPiece or Unigram vocabulary. `steps` are its normalizers and pre-tokenizers."""
    model = tokenizer["model"]
    by_type = {step["type"]: step for step in steps}
    lowers = bool(
        read_json(folder / "sentence_bert_config.json", optional=True).get("do_lower_case")
    )
    if is_unigram := isinstance(model["vocab"], list):
        known = {"Precompiled", "Replace", "Strip", "WhitespaceSplit", "Metaspace", "Lowercase"}
        entries = dict(enumerate(piece for piece, _ in model["vocab"]))
        scores = [float(score) for _, score in model["vocab"]]
        writer.add_tokenizer_model("t5")
        writer.add_token_scores((scores + [0.0] * size)[:size])
        writer.add_add_space_prefix(True)
        writer.add_remove_extra_whitespaces(True)
        if table := by_type.get("Precompiled", {}).get("precompiled_charsmap"):
            writer.add_precompiled_charsmap(base64.b64decode(table))
        unknown = model["unk_id"]
        strips = False
    else:
        known = {"BertNormalizer", "BertPreTokenizer", "Lowercase"}
        normalizer = by_type["BertNormalizer"]
        if not normalizer["handle_chinese_chars"] or model["continuing_subword_prefix"] != "##":
            raise JModelsError("unknown tokenizer: jmodels has only BERT's own kind of WordPiece")
        entries = {token: _spelled(piece) for piece, token in model["vocab"].items()}
        writer.add_tokenizer_model("bert")
        strips = (
            normalizer["lowercase"]
            if normalizer["strip_accents"] is None
            else normalizer["strip_accents"]
        )
        unknown = model["vocab"][model["unk_token"]]
        lowers = lowers or normalizer["lowercase"]
    if others := by_type.keys() - known:
        raise JModelsError(f"unknown tokenizer: tokenizer.json has a {min(others)} step")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowers or "Lowercase" in by_type)
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", strips)

    types = dict.fromkeys(entries, TokenType.NORMAL)
    for added in tokenizer.get("added_tokens", []):
        entries[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    types[unknown] = TokenType.UNKNOWN if is_unigram else TokenType.CONTROL
    writer.add_tokenizer_pre("default")
    writer.add_token_list([entries.get(token, f"[PAD{token}]") for token in range(size)])
    writer.add_token_types([types.get(token, TokenType.UNUSED) for token in range(size)])
    writer.add_unk_token_id(check_integer("the unknown token", unknown, 0, size - 1))
    add_frame(writer, tokenizer, size)


def add_frame(writer: GGUFWriter, tokenizer: dict[str, Any], size: int) -> None:
    """Adds the tokens that open and close each text, which are also what parts a pair."""
    whole = tokenizer["post_processor"]
    step = whole.get("processors", [whole])[-1]
    if "cls" in step:
        ids = [step["cls"][1], step["sep"][1]]
        is_doubled = step["type"] == "RobertaProcessing"
    else:
        names = [step["single"][at]["SpecialToken"]["id"] for at in (0, -1)]
        ids = [step["special_tokens"][n]["ids"][0] for n in names]
        is_doubled = len(step["pair"]) > 5
    opener, closer = (check_integer("a special token", token, 0, size - 1) for token in ids)
    writer.add_bos_token_id(opener)
    writer.add_eos_token_id(closer)
    writer.add_sep_token_id(closer)
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(is_doubled)


def _spelled(piece: str) -> str:
    """GGUF marks the pieces that start a word, where BERT marks the others."""
    return piece[2:] if piece.startswith("##") and len(piece) > 2 else SPACE + piece
