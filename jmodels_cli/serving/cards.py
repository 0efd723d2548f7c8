"""Descriptions of a server's models, in the forms of OpenAI's and of Ollama's API. None of them
shows a path."""

import hashlib
import json
import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jmodels_cli.engine.native import DefaultFloatMode
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.glance import Glance, type_name
from jmodels_cli.generation.sampling import recommended_options
from jmodels_cli.measure.describe import describe_template, parameter_count, sees
from jmodels_cli.serving.catalog import Catalog, explaining_failure, network_of
from jmodels_cli.serving.listings import Listing
from jmodels_cli.serving.protocol import Json, timestamp
from jmodels_cli.store.names import quants_in
from jmodels_cli.tokenizer import Tokenizer

FOR_EVER = 100 * 365 * 86400  # Ollama's command line prints "Forever" past twenty years.
OLLAMA_NAMES = {"temp": "temperature", "max_tokens": "num_predict"}


def openai_card(catalog: Catalog, listing: Listing, created: int) -> Json:
    """One card has the keys that the clients of OpenAI, Anthropic and vLLM look for."""
    if facts := catalog.facts_of(listing):
        context = facts.ctx_size
        generates = "generate" in facts.tasks
    else:
        seen = _glance(catalog, listing)
        limits = filter(None, [seen.context_length, listing.options.ctx_size])
        context = min(limits, default=0)
        generates = seen.generates
    return {
        **{"id": listing.name, "object": "model", "created": created, "owned_by": "jmodels"},
        **{"type": "model", "display_name": listing.name, "lifecycle": "active"},
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
        **dict.fromkeys(["context_length", "max_model_len", "max_input_tokens"], context or None),
        "generates": generates,
    }


def tags(catalog: Catalog) -> Json:
    return {"models": [_tag(catalog, listing) for listing in catalog.listings()]}


def running(catalog: Catalog) -> Json:
    rows = []
    for entry, seconds in catalog.loaded():
        row = _tag(catalog, entry.listing)
        del row["modified_at"]
        row["size"] = entry.facts.weight_bytes
        row["size_vram"] = 0
        row["context_length"] = entry.facts.ctx_size
        row["expires_at"] = timestamp(time.time() + min(seconds, FOR_EVER))
        rows.append(row)
    return {"models": rows}


def shown(catalog: Catalog, listing: Listing) -> Json:
    entry = catalog.entry(listing)
    if not entry.description:
        with explaining_failure(listing), DefaultFloatMode():
            entry.description = _description(listing, listing.open())
    about = entry.description.copy()
    tag = _tag(catalog, listing)
    system = listing.preset.system or about.pop("system")
    parameters = _parameters(about.pop("recommended") | listing.preset.options)
    modelfile = [f"FROM {listing.name}", *(f"PARAMETER {line}" for line in parameters)]
    if system:
        modelfile.append(f'SYSTEM """{system}"""')
    return about | {
        "system": system,
        "parameters": "\n".join(parameters),
        "modelfile": "\n".join(modelfile) + "\n",
        "details": tag["details"] | about["details"],
        "modified_at": tag["modified_at"],
    }


def _glance(catalog: Catalog, listing: Listing) -> Glance:
    facts = catalog.facts_of(listing)
    return catalog.library.glance(facts.path if facts else listing.path) or Glance()


def _tag(catalog: Catalog, listing: Listing) -> Json:
    """A real digest would take reading every file, so this one is of the name, size and time."""
    seen = _glance(catalog, listing)
    size = 0
    modified = 0.0
    with suppress(OSError):
        files = [listing.path] if listing.path.is_file() else listing.path.glob("*.safetensors")
        size = sum(path.stat().st_size for path in files)
        modified = listing.path.stat().st_mtime
    return {
        "name": listing.name,
        "model": listing.name,
        "modified_at": timestamp(modified),
        "size": size,
        "digest": hashlib.sha256(ascii([listing.name, size, modified]).encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "gguf",
            "family": seen.architecture,
            "families": [seen.architecture] if seen.architecture else None,
            "parameter_size": seen.size_label,
            "quantization_level": seen.file_type or "".join(quants_in(listing.name)[-1:]),
        },
    }


def _description(listing: Listing, file: GGUFFile) -> Json:
    """Returns what all the names of a model share."""
    network = network_of(listing, file)
    keys = file.metadata
    adapters_template = network.adapter.template if network.adapter else None
    template = listing.options.template or adapters_template
    template = template or keys.text("tokenizer.chat_template", "")
    chat = describe_template(file, network.ctx_size, template)
    generates = "generate" in network.tasks
    offline = replace(listing.options, may_download=False)
    abilities = {
        "completion": generates,
        "embedding": not generates,
        "tools": generates and chat["template"],
        "thinking": generates and chat["thinking"],
        "vision": generates and sees(listing.source, file, network, offline),
        "insert": generates and _fills_in(file),
    }
    count = parameter_count(file)
    info = {key: value for key, value in keys.scalars().items() if _is_shown(key, value)}
    info["general.parameter_count"] = count
    info[f"{network.architecture}.context_length"] = network.ctx_size
    details = {"parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"}
    if quantization := type_name(info.get("general.file_type")):
        details["quantization_level"] = quantization
    return {
        "license": str(info.get("general.license", "")),
        "template": template,
        "system": keys.text("general.system_message", ""),
        "recommended": recommended_options(keys),
        "capabilities": [name for name, has in abilities.items() if has],
        "details": details,
        "model_info": info,
    }


def _fills_in(file: GGUFFile) -> bool:
    with suppress(JModelsError):
        return bool(Tokenizer(file.metadata).vocabulary.infill_marks())
    return False


def _is_shown(key: str, value: object) -> bool:
    is_json = not isinstance(value, float) or math.isfinite(value)
    return is_json and not key.startswith(("GGUF.", "quantize.", "tokenizer.chat_template"))


def _parameters(options: dict[str, Any]) -> list[str]:
    """Writes them as a Modelfile does, with a line for each stop string."""
    return [
        f"{OLLAMA_NAMES.get(name, name)} {json.dumps(item, ensure_ascii=False)}"
        for name, value in options.items()
        for item in (value if isinstance(value, list) else [value])
    ]
