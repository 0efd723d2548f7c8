import json
from typing import Any

import click

from jmodels_cli.commands.helpers.options import (
    compute_options,
    json_option,
    load_options,
    mmproj_option,
    model_argument,
)
from jmodels_cli.errors import mebibytes, one_line


@click.command()
@model_argument(required=False)
@json_option
@mmproj_option
@compute_options()
def info(model: str | None, as_json: bool, **compute: Any) -> None:
    """Describe this CPU, and a model.

    It downloads no weights. For owner/repo, it lists each quantization with its size, and says
    whether jmodels runs it and whether it fits this machine's free memory.

    \b
    Examples:
      jmodels info model.gguf -c 4096
      jmodels info owner/repo
    """
    from jmodels_cli.measure.describe import describe_machine, describe_name

    options = load_options(compute)
    facts = describe_machine(options.settings())
    lines = [
        ("CPU", f"{facts['cpu']} ({facts['machine']})"),
        ("Kernels", f"{facts['isa']} (this CPU runs {', '.join(facts['available_isas'])})"),
        ("Threads", f"{facts['threads']} for prefill, {facts['decode_threads']} for decode"),
    ]
    if model is not None:
        facts |= describe_name(model, options)
        lines += _model_lines(facts) if "path" in facts else []
        lines += _offer_lines(facts) if "quantizations" in facts else []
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
    path = facts["path"] if facts["downloaded"] else "not downloaded yet"
    tools = {"own": "tools in its own form", "generic": "tools in the generic form"}
    template = f"{tools.get(facts['tools'])}, {'can' if facts['thinking'] else 'does not'} think"
    lines = [
        ("File", f"{path} ({mebibytes(facts['file_bytes'])})"),
        ("Architecture", f"{facts['architecture']}: {shape}"),
        ("Parameters", f"{facts['parameters']:,}"),
        *types,
        ("Weights", f"{mebibytes(facts['weight_bytes'])} in memory under {facts['policy']}"),
        ("KV cache", f"grows to {mebibytes(facts['kv_bytes'])} at {facts['ctx_size']} tokens"),
        ("Memory", f"{_fit(facts)} the {mebibytes(facts['free_bytes'])} that is free"),
    ]
    if facts["weight_bytes"] > facts["free_bytes"]:
        lines.append(("", "it can still run from the disk, as `jmodels pack --help` explains"))
    if facts["pooling"]:
        lines.append(("Use", _use(facts)))
    elif facts["template"]:
        lines.append(("Template", template))
    else:
        lines.append(("Template", "none, so it only continues a prompt"))
    if "generate" in facts["tasks"]:
        lines.append(("Pictures", "it sees them" if facts["sees"] else "it does not see them"))
    return lines


def _use(facts: dict[str, Any]) -> str:
    row = (
        "the mean of the tokens" if facts["pooling"] == "mean" else f"the {facts['pooling']} token"
    )
    return f"jmodels {facts['tasks'][0]}, from {row}"


def _offer_lines(facts: dict[str, Any]) -> list[tuple[str, str]]:
    rows = facts["quantizations"]
    width = max(len(row["name"]) for row in rows)

    def line(row: dict[str, Any]) -> str:
        size = mebibytes(row["bytes"]) if row["bytes"] else ""
        verdict = f"runs; {_fit(row)}" if row["runs"] else f"does not run: {row['reason']}"
        return f"{row['name']:{width}}  {size:>13}  {verdict}"

    free = f"with {mebibytes(facts['free_bytes'])} of memory free"
    lines = [("Quantizations", f"{len(rows)}, {free}"), *(("", line(row)) for row in rows)]
    if facts["converts_to"]:
        lines.append(("Converts to", f"{', '.join(facts['converts_to'])}; add one after a colon"))
    return lines


def _fit(facts: dict[str, Any]) -> str:
    verdict = "fits" if facts["fits"] else "does not fit"
    size = mebibytes(facts["memory_bytes"])
    return f"needs {size} for {facts['memory_tokens']} tokens, which {verdict}"
