"""ModernBERT and Granite Embedding R2: layer norms before each block, RoPE, and a window on both
sides in two layers of three."""

from dataclasses import replace

from jmodels_cli.architectures.layers import feed_forward
from jmodels_cli.architectures.layers.attention import Attention, half_window, slides
from jmodels_cli.architectures.layers.network import POOLINGS, Network
from jmodels_cli.architectures.layers.rope import declared_rotation, pair_count, sliding_rotation
from jmodels_cli.engine.ops import Activation
from jmodels_cli.errors import JModelsError

ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("gelu", "geglu"), "exact_gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu"),
    **dict.fromkeys(("silu", "swish", "swiglu"), "silu"),
}


def build(network: Network) -> None:
    keys = network.keys
    top = network.top
    keys.skip("attention.causal")
    whole = Attention(declared_rotation(network), bidirectional=True)
    window = half_window(keys.integer("attention.sliding_window", 0, least=0))
    sliding = replace(whole, rotation=sliding_rotation(network, pair_count(network)), window=window)
    activation = _activation(network, "hidden_activation")

    x = top.layer_norm(network.embed(), "token_embd_norm", has_bias=False)
    for layer in network.layers:
        attention = sliding if slides(layer, 3, whole_first=True) and window else whole
        has_norm = layer.index > 0 or "attn_norm.weight" in layer
        attention(layer, layer.layer_norm(x, "attn_norm", has_bias=False) if has_norm else x, x)
        feed_forward.dense(layer, layer.layer_norm(x, "ffn_norm", has_bias=False), activation, x)
    classified = POOLINGS[keys.integer("classifier.pooling_type", 1, most=2)]
    x = top.layer_norm(x, "output_norm", has_bias=False)
    network.pool(x, classified, activation=_activation(network, "classifier.activation"))


def _activation(network: Network, key: str) -> Activation:
    if (name := network.keys.text(key, "gelu")) not in ACTIVATIONS:
        raise JModelsError(
            f"the model file's {network.keys.prefix}{key} is {name!r}, which jmodels lacks"
        )
    return ACTIVATIONS[name]
