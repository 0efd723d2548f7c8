"""Sends a server mixed requests, with disconnects and malformed bodies. It needs Linux.

It exits with 1 if the server gives a 5xx, prints anything, answers one request in two ways, or
grows by more than 10% in memory over the second half of the run. The prompt cache takes thousands
of requests to fill, so a short run needs --no-prompt-cache.
"""

import json
import random
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from fixtures import Server, serving

PHASES = 4
WORDS = "the", "rain", "in", "Spain", "stays", "é", "\n", "<|im_end|>", "12"
JUNK: list[object] = [
    -1,
    1e999,
    10**400,
    "",
    "\ud800",
    [],
    [[]],
    {},
    {"type": 5},
    True,
    [None],
    [{"role": []}],
]
EXTRAS: list[dict[str, Any]] = [
    {},
    {"stream": True, "stream_options": {"include_usage": True}},
    {"n": 2, "stop": ["e"], "top_p": 0.9},
]
CHAT_EXTRAS: list[dict[str, Any]] = [
    {"logprobs": True, "top_logprobs": 2},
    {"response_format": {"type": "json_object"}},
    {"tools": [], "tool_choice": "none", "chat_template_kwargs": {"enable_thinking": False}},
]


def sound_request(generator: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(generator.choices(WORDS, k=generator.choice([1, 5, 20, 60])))
    body = {
        "max_tokens": generator.randrange(12),
        "seed": 1,
        "temperature": generator.choice([0, 1]),
    }
    body |= generator.choice(EXTRAS)
    if generator.random() < 0.3:
        return "/v1/completions", body | {
            "prompt": text,
            "echo": generator.random() < 0.5,
            "logprobs": 1,
        }
    messages = [{"role": "user", "content": text}]
    return "/v1/chat/completions", body | generator.choice(CHAT_EXTRAS) | {"messages": messages}


def exchange(
    server: Server, names: list[str], number: int, answers: dict[tuple[str, int], object]
) -> str:
    generator = random.Random(number)
    kind = generator.choice(["sound"] * 4 + ["left", "junk", "cut"])
    variant = generator.randrange(150)
    name = generator.choice(names)
    path, body = sound_request(random.Random(variant))
    if kind == "junk":
        body[generator.choice(list(body))] = generator.choice(JUNK)
    if kind == "left":
        body |= {"max_tokens": 2000, "ignore_eos": True}
    data = json.dumps(body | {"model": name}).encode()
    if kind == "cut":
        data = data[: generator.randrange(len(data))]
    with closing(server.send(path, data)) as connection:
        if kind == "left":
            if body.get("stream"):
                connection.getresponse().read(300)
            return "left early"
        response = connection.getresponse()
        content = response.read()
    if b"server_error" in content:
        return "500"
    if kind == "sound":
        events = re.findall(rb"(?m)^data: (\{.*)", content) if body.get("stream") else [content]
        choices = [choice for event in events for choice in json.loads(event).get("choices", [])]
        if not choices or answers.setdefault((name, variant), choices) != choices:
            return "wrong"
    return str(response.status)


def resident_mebibytes(server: Server) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) / 1024


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True)
@click.option("--requests", "count", default=2000, show_default=True)
@click.option("--no-prompt-cache", is_flag=True)
def main(models: tuple[str, ...], count: int, no_prompt_cache: bool) -> None:
    outcomes = Counter[str]()
    sizes = []
    answers: dict[tuple[str, int], object] = {}
    names = [Path(model).name for model in models]
    options = ["--no-prompt-cache"] if no_prompt_cache else []
    with serving(*models, *options) as server, ThreadPoolExecutor(12) as clients:
        for phase in range(PHASES):
            numbers = range(phase, count, PHASES)
            outcomes.update(clients.map(lambda n: exchange(server, names, n, answers), numbers))
            sizes.append(resident_mebibytes(server))
        server.process.terminate()
        complaints = server.complaints()
    memory = ", ".join(f"{size:.0f}" for size in sizes)
    click.echo(f"{dict(sorted(outcomes.items()))}; MiB: {memory}\n{complaints}")
    failed = (
        outcomes.keys() - {"200", "400", "left early"} or complaints or server.process.returncode
    )
    sys.exit(bool(failed) or sizes[-1] > 1.1 * sizes[PHASES // 2 - 1])


if __name__ == "__main__":
    main()
