"""Judges the keys that an architecture has not read. One that could change the arithmetic is
refused, since passing it over would give wrong answers that look right."""

import re
from collections.abc import Iterable

from jmodels_cli.architectures.layers.bases import PREFIX
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.reporting import log

MOST_NAMED = 12

# Each of these changes a model's arithmetic, unless it has one of the values beside it.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.temperature_scale": (0,),
    "attention.value_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "decision.block_count": (0,),
    "embedding_length_per_layer_input": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "moe_every_n_layers": (0,),
    "norm_top_k_prob": (True,),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "rope.scaling.yarn_mscale": (1,),
    "rope.section_order": ("tyxz",),
    "router_logit_softcapping": (0,),
    "ssm.dt_b_c_rms": (False,),
    "ssm.v_head_reordered": (True,),
    "swiglu_clamp": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
    "use_parallel_residual": (False,),
}

_HARMLESS = (
    # These describe a part that text never meets.
    r"(vision|audio|mm)[._].*|.*_token_(id|index)|.*mrope_.*|spatial_merge_size",
    # These repeat what tensors or other keys say.
    r"vocab_size|classifier\.output_labels|tensor_data_layout|full_attention_interval",
    r"(expert_(shared_)?)?feed_forward_length|expert_(used|shared|group_used)_count",
    r"attention\.(head_dim|value_length(_swa)?)|ssm\.inner_size|rope\.scale_linear",
    # Converters copy these whether or not the model has such a norm, or YaRN.
    r"attention\.layer_norm(_rms)?_epsilon",
    r"rope\.scaling\.(finetuned|original_context_length|yarn_(beta_.*|attn_factor|truncate))",
    # Like llama.cpp, we give Mistral and Phi-3 full attention, whatever window they declare.
    r"attention\.sliding_window",
)
HARMLESS = re.compile("|".join(_HARMLESS))
# The words of which the arithmetic's keys are made.
ARITHMETIC = re.compile(
    "activation|alibi|attention|attn|bias|block|cap|clamp|clip|conv|embedding|epsilon|expert|feed|"
    "ffn|gate|head|hidden|kda|layer|logit|loop|moe|multiplier|norm|position|residual|rope|rotary|"
    "router|scal|ssm|swiglu|temperature|window"
)


def check_unused_keys(metadata: Metadata, architecture: str) -> None:
    keys = metadata.section(architecture)
    rotation = metadata.section(PREFIX)
    refused = [rotation.prefix + key for key in rotation.unread()]
    unknown: list[str] = []
    for key in keys.unread():
        if key in NEUTRAL_VALUES:
            if not keys.is_among(key, NEUTRAL_VALUES[key]):
                refused.append(keys.prefix + key)
        elif HARMLESS.fullmatch(key):
            continue
        elif ARITHMETIC.search(key):
            refused.append(keys.prefix + key)
        else:
            unknown.append(keys.prefix + key)
    if refused:
        raise JModelsError(
            f"the model file sets {_listed(refused)}, which jmodels cannot apply; "
            "--override-key KEY= runs it without a key, and perhaps wrongly"
        )
    if unknown:
        log.warning("jmodels does not use the model file's %s", _listed(map(repr, unknown)))


def _listed(keys: Iterable[str]) -> str:
    names = list(keys)
    rest = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + rest
