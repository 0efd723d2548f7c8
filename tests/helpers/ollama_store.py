"""Writes models into a folder in the form in which Ollama keeps them."""

import hashlib
import json


def blob(folder, content):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    digest = hashlib.sha256(data).hexdigest()
    (folder / "blobs").mkdir(parents=True, exist_ok=True)
    (folder / "blobs" / f"sha256-{digest}").write_bytes(data)
    return {"digest": f"sha256:{digest}", "size": len(data)}


def manifest(folder, weights, renderer="", **layers):
    """Layers are bytes, or JSON."""
    return {
        "schemaVersion": 2,
        "config": blob(folder, {"model_format": "gguf", "renderer": renderer}),
        "layers": [
            {"mediaType": f"application/vnd.ollama.image.{kind}", **blob(folder, content)}
            for kind, content in {"model": weights.read_bytes(), **layers}.items()
        ],
    }


def store(folder, path, content):
    """`path` is within the folder, as in manifests/registry.ollama.ai/library/gemma3/4b."""
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    (folder / path).write_text(json.dumps(content))


def pulled(folder, name, weights, **layers):
    path = f"manifests/registry.ollama.ai/library/{name.replace(':', '/')}"
    store(folder, path, manifest(folder, weights, **layers))
