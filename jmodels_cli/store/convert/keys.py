"""Translates transformers' config.json into GGUF's metadata keys."""

from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFWriter, PoolingType, RopeScalingType
from numpy.typing import NDArray

from jmodels_cli.architectures.gemma3 import LAYERS_OF_27B
from jmodels_cli.architectures.layers.layer import MAX_LAYERS
from jmodels_cli.architectures.layers.rope import frequencies
from jmodels_cli.engine.native import MAX_HEAD
from jmodels_cli.errors import JModelsError, check_integer
from jmodels_cli.files.metadata import MAX_SIZE
from jmodels_cli.files.parts import ENCODER_TYPES, SEEING_TYPES, read_json
from jmodels_cli.store.convert import encoders

ARCHITECTURES = {
    **{name: name for name in ("gemma3", "gpt2", "llama", "qwen2", "qwen3")},
    "gemma3_text": "gemma3",
    **dict.fromkeys(("mistral", *SEEING_TYPES), "llama"),
    **dict.fromkeys(ENCODER_TYPES, "bert"),
}
TANH_GELU = "gelu_pytorch_tanh", "gelu_new"
# The others have SiLU. As in llama.cpp, BERT's exact GELU runs in the tanh form.
ACTIVATIONS = {"bert": ("gelu", *TANH_GELU), "gemma3": TANH_GELU, "gpt2": TANH_GELU}
GPT2_NAMES = {
    "activation_function": "hidden_act",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}

USUAL_YARN = {
    "attention_factor": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": None,
    "truncate": True,
}

# transformers leaves out what equals its own defaults.
DEFAULTS: dict[str, dict[str, Any]] = {
    "bert": {"layer_norm_eps": 1e-12, "max_position_embeddings": 512, "type_vocab_size": 2},
    "llama": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    "qwen2": {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    "qwen3": {
        "head_dim": 128,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    },
    "gpt2": {"layer_norm_epsilon": 1e-5, "max_position_embeddings": 1024},
    "gemma3": {
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "rms_norm_eps": 1e-6,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
}


class Config:
    """A model's config.json, with its defaults filled in and its sizes checked."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "config.json").exists():
            if (folder / "adapter_config.json").exists():
                raise JModelsError(
                    f"{folder} is a LoRA adapter; name its base model, and give it as --lora"
                )
            raise JModelsError(f"{folder} has no config.json; name a GGUF file or a model's folder")
        whole = read_json(folder / "config.json")
        kind = whole.get("model_type")
        if kind not in ARCHITECTURES:
            raise JModelsError(
                f"unknown architecture {kind!r}; jmodels converts {', '.join(ARCHITECTURES)}"
            )
        if "quantization_config" in whole:
            raise JModelsError(f"the model in {folder} is already quantized; convert the original")
        self.architecture = ARCHITECTURES[kind]
        given = {**whole, **whole.get("text_config", {})}
        if kind in SEEING_TYPES and given["model_type"] not in ("llama", kind):
            raise JModelsError(f"jmodels converts {kind} only with a llama as its language model")
        self.values = DEFAULTS[self.architecture] | {
            GPT2_NAMES.get(k, k): v for k, v in given.items() if v is not None
        }

        self.layers = self._size("num_hidden_layers", most=MAX_LAYERS)
        self.width = self._size("hidden_size")
        self.heads = self._size("num_attention_heads")
        self.kv_heads = self._size("num_key_value_heads", self.heads)
        self.head_size = self._size("head_dim", self.width // self.heads, MAX_HEAD)
        self.context = self._size("max_position_embeddings")
        self.first_position = 0
        self._folder = folder
        self.is_classifier = encoders.is_classifier(self.values)
        if self.architecture == "bert":
            if kind != "bert":  # RoBERTa counts its positions from past its padding token.
                padding = self.values.get("pad_token_id", 1)
                self.first_position = check_integer("pad_token_id", padding, 0, MAX_SIZE) + 1
            self.context = encoders.token_limit(folder, self.context - self.first_position)
        # Version 5 of transformers gathers RoPE's settings, by kind of layer where they differ.
        rope = self.values.get("rope_parameters") or self.values.get("rope_scaling", {})
        self._rope = {
            "rope_theta": self.values.get("rope_theta"),
            **rope.get("full_attention", rope),
        }
        self._sliding_rope = rope.get("sliding_attention", {})
        self._rope_type = self._rope.get("rope_type", self._rope.get("type", "default"))

    def add_keys(self, writer: GGUFWriter) -> None:
        expected = ACTIVATIONS.get(self.architecture, ("silu",))
        activation = self.values.get(
            "hidden_activation", self.values.get("hidden_act", expected[0])
        )
        if activation not in expected:
            raise JModelsError(f"GGUF's {self.architecture} has no {activation!r} activation")
        if self.values.get("use_sliding_window"):
            raise JModelsError(f"GGUF's {self.architecture} has no sliding window")
        looks_ahead = self.values.get("use_bidirectional_attention")
        is_causal = self.values.get("is_causal", True) and not looks_ahead
        if not is_causal and self.architecture != "bert":
            raise JModelsError(
                f"the model attends both ways, and GGUF's {self.architecture} does not; use a GGUF "
                "file from its makers"
            )
        writer.add_block_count(self.layers)
        writer.add_context_length(self.context)
        writer.add_embedding_length(self.width)
        writer.add_head_count(self.heads)
        if self.architecture == "bert":
            self._add_bert_keys(writer)
            return
        encoders.add_pooling(writer, self._folder, is_encoder=False)
        if self.architecture == "gpt2":
            self._add_gpt2_keys(writer)
            return
        writer.add_feed_forward_length(self._size("intermediate_size"))
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(float(self.values["rms_norm_eps"]))
        self._add_rope_keys(writer)
        if self.architecture == "gemma3":
            self._add_gemma_keys(writer)

    def rope_divisors(self) -> NDArray[np.float32] | None:
        """Returns the divisor of each RoPE frequency under Llama 3.1's scaling, which slows the low
        frequencies by a factor, keeps the high ones, and blends those between."""
        if self._rope_type != "llama3":
            return None
        rope = self._rope
        turns = np.array(frequencies(rope["rope_theta"], [1] * (self.head_size // 2)), np.float64)
        turns_in_context = turns * (rope["original_max_position_embeddings"] / (1 << 64))
        low = rope["low_freq_factor"]
        high = rope["high_freq_factor"]
        kept = np.clip((turns_in_context - low) / (high - low), 0, 1)
        return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)

    def _add_rope_keys(self, writer: GGUFWriter) -> None:
        rope = self._rope
        kind = self._rope_type
        if kind not in ("default", "llama3", "linear", "yarn"):
            raise JModelsError(f"the model scales RoPE by {kind!r}, which jmodels cannot convert")
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(float(rope["rope_theta"]))
        if kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(kind))
            writer.add_rope_scaling_factor(float(rope["factor"]))
        if kind == "yarn":
            for key, usual in USUAL_YARN.items():
                if rope.get(key) not in (None, usual):
                    raise JModelsError(
                        f"llama.cpp would ignore the YaRN setting {key!r} of this model"
                    )
            if original := rope.get("original_max_position_embeddings"):
                writer.add_rope_scaling_orig_ctx_len(
                    check_integer("YaRN's context", original, 1, MAX_SIZE)
                )

    def _add_bert_keys(self, writer: GGUFWriter) -> None:
        values = self.values
        positions = values.get("position_embedding_type", "absolute")
        if positions != "absolute" or values.get("is_decoder"):
            raise JModelsError("GGUF's bert has only absolute positions, and attention both ways")
        writer.add_feed_forward_length(self._size("intermediate_size"))
        writer.add_layer_norm_eps(float(values["layer_norm_eps"]))
        writer.add_causal_attention(False)
        writer.add_token_type_count(self._size("type_vocab_size"))
        if self.is_classifier:
            writer.add_pooling_type(PoolingType.RANK)
        else:
            encoders.add_pooling(writer, self._folder, is_encoder=True)

    def _add_gpt2_keys(self, writer: GGUFWriter) -> None:
        values = self.values
        scales_by_layer = values.get("scale_attn_by_inverse_layer_idx")
        if scales_by_layer or not values.get("scale_attn_weights", True):
            raise JModelsError("GGUF's gpt2 cannot express this model's attention scale")
        writer.add_feed_forward_length(self._size("intermediate_size", 4 * self.width))
        writer.add_layer_norm_eps(float(values["layer_norm_epsilon"]))

    def _add_gemma_keys(self, writer: GGUFWriter) -> None:
        values = self.values
        # GGUF has no key for the attention's scale, so it must be the one that readers assume.
        implied = self.width / self.heads if self.layers == LAYERS_OF_27B else self.head_size
        if values["query_pre_attn_scalar"] != implied or "attn_logit_softcapping" in values:
            raise JModelsError("GGUF's gemma3 cannot express this model's attention scale or cap")
        period = values["sliding_window_pattern"]
        slides = [kind == "sliding_attention" for kind in values.get("layer_types", ())]
        if False in slides:
            period = slides.index(False) + 1
        # Older llama.cpp reads a period, but ignores an array.
        regular = slides == [(index + 1) % period > 0 for index in range(len(slides))]
        writer.add_sliding_window_pattern(period if regular else slides)
        writer.add_sliding_window(self._size("sliding_window"))
        base = self._sliding_rope.get("rope_theta", values["rope_local_base_freq"])
        writer.add_rope_freq_base_swa(float(base))
        if "final_logit_softcapping" in values:
            writer.add_final_logit_softcapping(float(values["final_logit_softcapping"]))

    def _size(self, key: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        return check_integer(f"{key} in config.json", self.values.get(key, default), 1, most)
