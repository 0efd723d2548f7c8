"""Times eight requests to `jmodels serve` at once and in turn, beside llama.cpp's batched decode.

The rate of jmodels counts the whole time of the requests, with HTTP and short prompts. That of
llama.cpp counts its decode calls alone. The two take turns, and the figures are medians. Run
nothing else meanwhile.
"""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np

from reference import PEER_SCRIPT
from serving import Server, serving

REQUESTS = 8


def rate(server: Server, tokens: int, together: int, first_token: int) -> tuple[float, list[str]]:
    def ask(number: int) -> str:
        body = {
            "prompt": [first_token + number],
            "max_tokens": tokens,
            "ignore_eos": True,
            "seed": number,
        }
        return str(server.ask("/v1/completions", body)[1]["choices"][0]["text"])

    start = time.perf_counter()
    with ThreadPoolExecutor(together) as clients:
        texts = list(clients.map(ask, range(REQUESTS)))
    return REQUESTS * tokens / (time.perf_counter() - start), texts


def peer_rate(python: str, model: Path, tokens: int, threads: int, together: int) -> float:
    options = "--threads", threads, "--generate", tokens, "--sequences", together
    return float(
        subprocess.check_output(list(map(str, (python, PEER_SCRIPT, "batched", model, *options))))
    )


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--llama-cpp-python", "python", required=True, help="A Python with llama_cpp.")
@click.option("--tokens", default=32, show_default=True, help="Tokens in each answer.")
@click.option("--threads", default=2, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(models: tuple[Path, ...], python: str, tokens: int, threads: int, rounds: int) -> None:
    click.echo(
        "| File | In turn | At once | Gain | llama.cpp, one | Eight | Gain |\n|---"
        + "|---:" * 6
        + "|"
    )
    for model in models:
        samples = []
        with serving(model, "--threads", threads) as server:
            for done in range(rounds):
                (alone, expected), (together, texts) = (
                    rate(server, tokens, n, 300 + done) for n in (1, REQUESTS)
                )
                assert texts == expected, "an answer changed with the other requests"
                one, eight = (peer_rate(python, model, tokens, threads, n) for n in (1, REQUESTS))
                samples.append((alone, together, together / alone, one, eight, eight / one))
        click.echo(
            "| {} | {:.1f} | {:.1f} | {:.2f} | {:.1f} | {:.1f} | {:.2f} |".format(
                model.stem, *np.median(samples, axis=0)
            )
        )


if __name__ == "__main__":
    main()
