"""Mamba-2, from a layer's normalized input to its output projection."""

from jmodels_cli.architectures.layers.layer import Layer, with_bias
from jmodels_cli.engine.ops import Value
from jmodels_cli.engine.parameters import ScanHeads


def mamba2(layer: Layer, x: Value, add_to: Value) -> Value:
    graph = layer.graph
    keys = layer.network.keys.section("ssm")
    names = "inner_size", "time_step_rank", "group_count", "state_size"
    shape = ScanHeads(*map(keys.integer, names))
    sizes = [shape.width, shape.channels, shape.heads]
    *linears, steps = layer.fused_linears("ssm_in", sizes, x.width)
    linears.append(with_bias(steps, layer.vector("ssm_dt.bias", shape.heads)))
    gate, y, step = graph.matmul(x, *linears, label="ssm_in")

    kernels = layer.floats("ssm_conv1d.weight", shape.channels, keys.integer("conv_kernel"))
    y = graph.convolve(y, kernels, "silu", layer.optional_vector("ssm_conv1d.bias", shape.channels))
    log_decays, skips = (layer.floats(name, shape.heads, 1).ravel() for name in ("ssm_a", "ssm_d"))
    y = graph.scan(shape, [y, gate, step], log_decays, skips)
    gains = layer.floats("ssm_norm.weight", shape.groups, shape.width // shape.groups).ravel()
    y = graph.group_norm(y, gains, layer.network.epsilon, shape.groups)
    return layer.project(y, "ssm_out", add_to)
