"""What to tell somebody who types another runner's command or option."""

from collections.abc import Iterable

_HINTS = {
    "ls": "use `jmodels list`",
    "show": "use `jmodels info`",
    "download": "use `jmodels pull`",
    "quantize create": "use `jmodels convert`",
    "server": "use `jmodels serve`",
    "ps stop": "only `jmodels serve` keeps models loaded; Ollama's `ps` and `stop` work against it",
    "-m --model -hf -hfr --hf-repo": "give the model as the first argument, with no option",
    "-ngl --n-gpu-layers --gpu-layers": "leave it out, since jmodels runs on the CPU alone",
    "-fa --flash-attn --jinja --mmap --verbose": "leave it out, since it is always on",
    "--metrics": "leave it out, since `jmodels serve` always has /metrics",
    "--embedding --embeddings --reranking": "leave it out; a model's file says what it does",
    "-cb --cont-batching": "leave it out, since requests always run together",
    "--mlock --no-mmap": "leave it out, since weights are held in memory unless they are packed",
    "--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx": (
        "RoPE comes from the file's keys; set them with --override-key, "
        "as in qwen3.rope.scaling.factor=4"
    ),
    "--override-kv": "use --override-key",
    "-a --alias --models-preset --modelfile": "use `jmodels serve --config`",
    "--keepalive": "use `jmodels serve --keep-alive`",
    "-ub --ubatch-size": "use --batch-size",
    "-i --interactive -cnv --conversation": "use `jmodels chat`",
    "-no-cnv --no-conversation": "use --raw",
    "-sys --system-prompt": "use --system",
    "--n-predict --predict --max-new-tokens": "use --max-tokens",
    "-s": "use --seed",
    "-r --reverse-prompt": "use --stop",
    "-md --model-draft": "use --draft",
    "-ctk -ctv --cache-type-k --cache-type-v": "use --kv-type",
    "-np": "use --parallel",
    "--format -j": "use --json-schema",
    "--grammar --grammar-file": "use `jmodels run --grammar FILE`",
    "--chat-template-file": "use --chat-template",
}


def hint(words: Iterable[str], own: Iterable[str]) -> str | None:
    """Explains the first word that is a habit, and not one of our `own`. It looks at whole words,
    because click would read -ngl as -n with the value gl."""
    hints = {habit: text for habits, text in _HINTS.items() for habit in habits.split()}
    names = (word.partition("=")[0] for word in words)
    known = {*own}
    habit = next((name for name in names if name in hints and name not in known), None)
    return habit and f"there is no {habit} here; {hints[habit]}"
