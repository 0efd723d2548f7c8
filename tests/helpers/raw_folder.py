"""A tiny model as transformers saves it, as plain data that a test may spoil."""

import json
import math
from dataclasses import dataclass

import numpy as np

from jmodels_cli.tokenizer.bpe import GPT2_WORDS
from random_model import CHAT_TEMPLATE

VOCABULARY, WIDTH, HIDDEN = 270, 32, 64
WEIGHTS = "model.safetensors"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 5, "sliding_window_pattern": 2}
CONFIGS = {
    "llama": {"rope_scaling": LLAMA3_ROPE},
    "qwen3": {"rope_scaling": YARN},
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention"], "final_logit_softcapping": 9.0},
}


@dataclass
class RawFolder:
    files: dict  # JSON by name; for the weights, their header
    data: bytes

    @staticmethod
    def make(kind="llama"):
        header, data = _weights(_shapes(kind))
        config = {
            "model_type": kind,
            "vocab_size": VOCABULARY,
            "hidden_size": WIDTH,
            "intermediate_size": HIDDEN,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "max_position_embeddings": 256,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e4,
            "eos_token_id": 1,
        }
        files = {
            WEIGHTS: header,
            "model.safetensors.index.json": {
                "weight_map": dict.fromkeys(list(header)[:2], WEIGHTS)
            },
            "config.json": config | CONFIGS[kind],
            "generation_config.json": {"eos_token_id": [1, 3]},
            "tokenizer.json": _tokenizer(pieces=kind == "gemma3_text"),
            "tokenizer_config.json": {"bos_token": "<s>", "chat_template": CHAT_TEMPLATE},
        }
        return RawFolder(json.loads(json.dumps(files)), data)

    def write(self, folder):
        folder.mkdir(exist_ok=True)
        for name, value in self.files.items():
            content = json.dumps(value).encode()
            if name.endswith(".safetensors"):
                content = len(content).to_bytes(8, "little") + content + self.data
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        return folder


def encoder_folder(kind="bert", classifies=False):
    """A sentence-transformers model or a cross-encoder. `kind` decides the tokenizer too."""
    linears = {f"attention.self.{name}": [WIDTH, WIDTH] for name in ("query", "key", "value")}
    linears |= {"attention.output.dense": [WIDTH, WIDTH], "attention.output.LayerNorm": [WIDTH]}
    linears |= {"intermediate.dense": [HIDDEN, WIDTH], "output.dense": [WIDTH, HIDDEN]}
    linears = {f"encoder.layer.0.{name}": shape for name, shape in linears.items()}
    linears |= {"encoder.layer.0.output.LayerNorm": [WIDTH], "embeddings.LayerNorm": [WIDTH]}
    tables = {"word": VOCABULARY, "position": 40, "token_type": 1 + (kind == "bert")}
    shapes = {f"embeddings.{name}_embeddings.weight": [n, WIDTH] for name, n in tables.items()}
    if classifies and kind != "bert":
        linears |= {"classifier.dense": [WIDTH, WIDTH], "classifier.out_proj": [1, WIDTH]}
    else:
        linears |= {"pooler.dense": [WIDTH, WIDTH]} | (
            {"classifier": [1, WIDTH]} if classifies else {}
        )
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    trunk = f"{kind.removeprefix('xlm-')}." * classifies
    header, data = _weights({n if "classifier" in n else trunk + n: s for n, s in shapes.items()})
    config = {
        "model_type": kind,
        "architectures": ["ForSequenceClassification" if classifies else "Model"],
        "id2label": {"0": "LABEL_0"},
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": tables["position"],
        "type_vocab_size": tables["token_type"],
        "pad_token_id": 1,
    }
    files = {WEIGHTS: header, "config.json": config, "tokenizer.json": _encoder_tokenizer(kind)}
    files["tokenizer_config.json"] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if not classifies:
        files["modules.json"] = [{"type": "models.Pooling", "path": "1_Pooling"}]
        files["1_Pooling/config.json"] = {"pooling_mode_cls_token": True}
        files["sentence_bert_config.json"] = {"max_seq_length": 30}
    return RawFolder(json.loads(json.dumps(files)), data)


def _encoder_tokenizer(kind):
    special, letters = ["<s>", "<pad>", "</s>", "<unk>"], [*"etaoinshr", "th", "ain"]
    if kind == "bert":
        pieces = [*special, *letters, *(f"##{piece}" for piece in letters)]
        model = {"type": "WordPiece", "unk_token": "<unk>", "continuing_subword_prefix": "##"}
        model |= {"max_input_chars_per_word": 100, "vocab": {p: n for n, p in enumerate(pieces)}}
        flags = dict.fromkeys(("clean_text", "handle_chinese_chars"), True)
        steps = {
            "normalizer": {"type": "BertNormalizer", "lowercase": False, "strip_accents": None}
            | flags
        }
        steps["pre_tokenizer"] = {"type": "BertPreTokenizer"}
    elif kind == "roberta":
        model = _tokenizer(pieces=False)["model"]
        model["vocab"] = {p: n for n, p in enumerate([*special, *list(model["vocab"])[4:]])}
        steps = {
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        }
    else:
        pieces = [*special, "\u2581", *letters, "\u2581t", "\u2581r"]
        model = {
            "type": "Unigram",
            "unk_id": 3,
            "vocab": [[p, -1.0 - n] for n, p in enumerate(pieces)],
        }
        steps = {"pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581"}}
    frame = {"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]}
    if kind != "bert":
        frame |= {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": c, "special": True} | flags for n, c in enumerate(special)]
    return {"added_tokens": added, "post_processor": frame, "model": model} | steps


def peft_adapter(extra=None):
    """An adapter for the model that `RawFolder.make` gives, perhaps with one more tensor."""
    shapes = {
        f"model.layers.0.self_attn.{name}_proj.lora_{factor}.weight": shape
        for name in "qv"
        for factor, shape in (("A", [2, WIDTH]), ("B", [WIDTH, 2]))
    }
    shapes |= {extra: [2, WIDTH]} if extra else {}
    header, data = _weights({f"base_model.model.{name}": shape for name, shape in shapes.items()})
    config = {"peft_type": "LORA", "lora_alpha": 4, "alpha_pattern": {"v_proj": 2}}
    return RawFolder({"adapter_model.safetensors": header, "adapter_config.json": config}, data)


def _weights(shapes):
    random, header, data = np.random.default_rng(0), {}, b""
    for name, shape in shapes.items():
        end = len(data) + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [len(data), end]}
        data += random.normal(0, 0.2, shape).astype("<f2").tobytes()
    return header, data


def _shapes(kind):
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] * (kind == "gemma3_text")
    layer = {
        **{f"self_attn.{name}_proj": [WIDTH, WIDTH] for name in "qkvo"},
        **{f"self_attn.{name}_norm": [16] for name in "qk" if kind != "llama"},
        **{f"mlp.{name}_proj": [HIDDEN, WIDTH] for name in ("gate", "up")},
        "mlp.down_proj": [WIDTH, HIDDEN],
        **{name: [WIDTH] for name in norms},
    }
    shapes = {"embed_tokens": [VOCABULARY, WIDTH], "norm": [WIDTH]}
    shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def _tokenizer(pieces):
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    codes = *range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)
    singles = [f"<0x{n:02X}>" for n in range(256)] + ["t", "h"] if pieces else map(chr, codes)
    splitting = [
        {"type": "Split", "pattern": {"Regex": GPT2_WORDS}},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ]
    return {
        "added_tokens": [{"id": n, "content": c, "special": True} for n, c in enumerate(special)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitting},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        },
        "model": {
            "type": "BPE",
            "byte_fallback": pieces,
            "vocab": {piece: n for n, piece in enumerate([*special, *singles, "th"])},
            "merges": [["t", "h"]],
        },
    }
