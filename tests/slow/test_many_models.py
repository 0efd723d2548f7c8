"""Ten models that take turns in the memory of three, and the memory of one that is let go."""

import os
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jmodels_cli import Model
from reference import SMOLLM2
from serving import serving
from support import eventually, invoke

NAMES = "llama", "gemma2", "gemma3", "gemma4", "qwen35", "lfm2", "qwen3", "gpt2", "phi3", "mistral3"
REQUESTS = int(os.environ.get("JMODELS_TEST_REQUESTS", 400))
PROMPTS = ["The rain in Spain " * count for count in range(1, 5)]


def test_ten_models_in_the_memory_of_three(tiny, tmp_path):
    expected, sizes = {}, []
    for name in NAMES:
        shutil.copy(tiny(name, "F32"), tmp_path / f"{name}.gguf")
        with Model.load(tiny(name, "F32")) as model:
            sizes.append(model._loaded.weights.network.weights.size)
            for prompt in PROMPTS:
                expected[name, prompt] = model.generate(prompt, max_tokens=8).result().text

    def ask(seed):
        chance = random.Random(seed)
        name, prompt = chance.choice(list(expected))
        body = {"model": name, "prompt": prompt, "raw": True, "stream": False}
        body |= {"options": {"temperature": 0, "num_predict": 8}}
        body |= {"keep_alive": chance.choice([*[None] * 9, 0, "5ms", -1])}
        if not seed % 20:  # An agent that hangs up must cost the others nothing.
            server.send("/api/generate", body).close()
        status, response = server.ask("/api/generate", body)
        assert (status, response.get("response")) == (200, expected[name, prompt]), response
        return sum(row["size"] for row in server.ask("/api/ps")[1]["models"])

    memory = 3 * sum(sizes) // len(sizes)  # Their contexts must fit in it too.
    with serving(tmp_path / "llama.gguf", "--models-dir", tmp_path, memory=memory) as server:
        with ThreadPoolExecutor(6) as clients:
            most_loaded = max(clients.map(ask, range(REQUESTS)))
        swaps = sum("memory is short" in line for line in server.lines)
        print(f"{REQUESTS} requests, and {swaps} models unloaded for memory")
        assert swaps > REQUESTS / 10 and most_loaded <= memory
        server.process.terminate()
        assert server.complaints() == ""


def test_a_models_memory_returns(smollm2_folder, tmp_path):
    def resident():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) << 10

    model = Path(invoke("pull", SMOLLM2).stdout.strip())
    with serving() as server:
        idle = resident()
        for _ in range(3):
            body = {"model": SMOLLM2, "prompt": "Hi " * 300, "stream": False}
            assert server.ask("/api/generate", body | {"options": {"num_predict": 8}})[0] == 200
            assert resident() > idle + model.stat().st_size
            server.ask("/api/generate", {"model": SMOLLM2, "keep_alive": 0})
            eventually(lambda: resident() < idle + (16 << 20), 10)
