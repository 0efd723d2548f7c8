"""What to do about the keys that an architecture did not read."""

import re

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.reporting import log

# Each of these changes a model's arithmetic, unless it has one of the values beside it.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_length_per_layer_input": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "norm_top_k_prob": (True,),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "rope.section_order": ("tyxz",),
    "router_logit_softcapping": (0,),
    "ssm.v_head_reordered": (True,),
    "swiglu_clamp": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
    "use_parallel_residual": (False,),
}

# These repeat what tensors or other keys say, or describe a part that text never meets.
# Like llama.cpp, we give Mistral and Phi-3 full attention, whatever window they declare.
HARMLESS = re.compile(
    r"(vision|audio|mm)[._].*|.*_token_id|.*mrope_.*|vocab_size|pooling_type|tensor_data_layout"
    r"|(expert_(shared_)?)?feed_forward_length|expert_used_count|full_attention_interval"
    r"|attention\.(sliding_window|value_length(_swa)?)|ssm\.inner_size"
    r"|rope\.(scale_linear|scaling\.(finetuned|original_context_length))"
)


def check_unused(keys: Metadata) -> None:
    unknown = []
    for key in keys.unread():
        if key not in NEUTRAL_VALUES:
            unknown += [] if HARMLESS.fullmatch(key) else [key]
        elif not keys.is_among(key, NEUTRAL_VALUES[key]):
            raise JModelsError(
                f"the model file sets {keys.prefix}{key}, which jmodels cannot apply"
            )
    if unknown:
        log.warning("jmodels does not use the model file's key %r", keys.prefix + unknown[0])
