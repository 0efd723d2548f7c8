import json
from typing import Any

import click

from jmodels_cli.commands.helpers.options import chosen_settings, compute_options, json_option
from jmodels_cli.errors import one_line
from jmodels_cli.reporting import mebibytes


@click.command()
@click.argument("model", required=False)
@json_option
@compute_options()
def info(model: str | None, as_json: bool, **compute: Any) -> None:
    """Describe this CPU, and a model.

    \b
    Example:
      jmodels info model.gguf -c 4096
    """
    from jmodels_cli.measure.describe import describe_machine, describe_model
    from jmodels_cli.store import open_model

    facts = describe_machine(chosen_settings(compute))
    lines = [
        ("CPU", f"{facts['cpu']} ({facts['machine']})"),
        ("Kernels", f"{facts['isa']} (this CPU runs {', '.join(facts['available_isas'])})"),
        ("Threads", f"{facts['threads']} for prefill, {facts['decode_threads']} for decode"),
    ]
    if model is not None:
        facts |= describe_model(open_model(model), compute["policy"], compute["ctx_size"])
        lines += _model_lines(facts)
    click.echo(
        json.dumps(facts) if as_json else "\n".join(f"{k:14}{one_line(v)}" for k, v in lines)
    )


def _model_lines(facts: dict[str, Any]) -> list[tuple[str, str]]:
    shape = "{layers} layers, width {width}, {vocabulary_size} tokens".format_map(facts)
    types = [
        (
            f"  {name}",
            f"{kind['tensors']} tensors, {mebibytes(kind['bytes'])}, "
            + ("packed" if kind["packed"] else "dequantized to float32"),
        )
        for name, kind in facts["tensor_types"].items()
    ]
    return [
        ("File", f"{facts['path']} ({mebibytes(facts['file_bytes'])})"),
        ("Architecture", f"{facts['architecture']}: {shape}"),
        ("Parameters", f"{facts['parameters']:,}"),
        *types,
        ("Weights", f"{mebibytes(facts['weight_bytes'])} in memory under {facts['policy']}"),
        ("KV cache", f"grows to {mebibytes(facts['kv_bytes'])} at {facts['ctx_size']} tokens"),
    ]
