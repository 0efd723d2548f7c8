"""Ministral 3 and Devstral 2: Llama, whose queries grow with each original context that passes."""

from dataclasses import replace
from decimal import Decimal

import numpy as np

from jmodels_cli.architectures import llama
from jmodels_cli.architectures.layers.attention import Attention
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.layers.rope import EXACT, declared_rotation, original_context
from jmodels_cli.errors import JModelsError

MOST_PERIODS = 4096


def build(network: Network) -> None:
    log_multiplier = network.keys.number("rope.scaling.yarn_log_multiplier", 0)
    rotation = declared_rotation(network, adjacent=True, log_multiplier=log_multiplier)
    if growth := network.keys.number("attention.temperature_scale", 0):
        period = original_context(network)
        if (count := network.context_length // period + 1) > MOST_PERIODS:
            raise JModelsError(f"the model's context is over {MOST_PERIODS} times its original one")
        scales = [1 + growth * float(Decimal(n + 1).ln(EXACT)) for n in range(count)]
        with np.errstate(over="ignore"):  # An infinite scale reaches the logits, and is an error.
            rotation = replace(rotation, position_scales=np.array(scales, "f"), period=period)
    llama.stack(network, Attention(rotation))
