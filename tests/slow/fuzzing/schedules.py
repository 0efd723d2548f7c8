"""Everything at once. Clients generate, abort and hang up while the models are closed, memory runs
short, the template's process dies and a file is overwritten. Whatever is answered must be what the
request gets alone, and an error must have one of those causes.

The seed fixes what each thread does. The system decides how they interleave.
"""

import gc
import io
import json
import os
import re
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import closing, nullcontext, redirect_stderr
from dataclasses import dataclass
from functools import cache
from http.client import HTTPConnection
from multiprocessing import get_context
from random import Random

import numpy as np
import pytest
from gguf import GGUFReader

from fuzzing.mishaps import Mishaps
from fuzzing.seeds import model_path
from jmodels_cli import JModelsError, Model
from jmodels_cli.commands.serve import serve
from jmodels_cli.serving import server
from tiny import PROMPT

# Attention, windows and recurrent states, with each kind of drafter: prompt lookup alone, a model,
# the file's own block, and a head in a file of its own.
PAIRS = [
    ("llama3", None),
    ("llama3", "llama3"),
    ("gemma3", "gemma3"),
    ("gemma4", "gemma4-assistant"),
    ("qwen35", "qwen35"),
    ("qwen35-mtp", None),
    ("lfm2", None),
    ("lfm2", "lfm2"),
]
SECOND_MODELS = ["llama", "lfm2", "gemma3"]
SCHEMA = {"type": "object", "properties": {"the rain": {"enum": ["in Spain", 12]}}}
CLIENTS, REQUESTS = 4, 5
VARIANTS = 24


@dataclass(frozen=True)
class Ask:
    """One of a few requests, so that they share prefixes, and their answers are computed once."""

    prompt: tuple[int, ...] | str  # Ids are continued, and a text goes through the template.
    max_tokens: int
    temp: float
    constrains_answer: bool

    @staticmethod
    def numbered(number):
        random = Random(number)
        start = random.choice([PROMPT[:3], PROMPT[:20], PROMPT[:120], [9, 10] * 12])
        if number == 1:  # Its reply leaves a window's first page.
            start = PROMPT[:270]
        text = "the rain in Spain " * random.choice([1, 4])
        is_chat = number % 3 == 0
        return Ask(
            f"{text}{number}" if is_chat else (*start, 5 + number),
            40 if number == 1 else random.choice([1, 12, 24, 40]),
            random.choice([0, 0, 0.8]),
            is_chat and number % 2 == 0,
        )

    def stream(self, model, **options):
        options |= {"max_tokens": self.max_tokens, "temp": self.temp, "seed": 1, "logprobs": 0}
        options |= {"json_schema": SCHEMA} if self.constrains_answer else {"ignore_eos": True}
        if isinstance(self.prompt, str):
            return model.chat(self.prompt, **options)
        return model.generate(self.prompt, **options)

    def request(self, name, is_streamed):
        body = {"model": name, "max_tokens": self.max_tokens, "temperature": self.temp, "seed": 1}
        body |= {"stream": is_streamed, "ignore_eos": not self.constrains_answer}
        if self.constrains_answer:
            schema = {"name": "answer", "schema": SCHEMA}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if isinstance(self.prompt, str):
            messages = [{"role": "user", "content": self.prompt}]
            return "/v1/chat/completions", body | {"messages": messages, "logprobs": True}
        return "/v1/completions", body | {"prompt": self.prompt, "logprobs": 0}


ASKS = [Ask.numbered(number) for number in range(VARIANTS)]


@cache
def alone(path):
    """Returns each request's result from another process, which no sanitizer slows down."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_results, path).result()


def _results(path):
    """Answers with no cache, no draft and nobody else."""
    with Model.load(path, threads=1) as model:
        return {a: a.stream(model, speculate=False, prompt_cache=False).result() for a in ASKS}


@cache
def other_weights(name):
    """Writes a file of the same size and keys."""
    path = model_path(name)
    content = np.fromfile(path, np.uint8)
    [table] = [t for t in GGUFReader(path).tensors if t.name == "token_embd.weight"]
    rows = content[table.data_offset :][: table.n_bytes].reshape(int(table.shape[1]), -1)
    rows[:] = rows[::-1].copy()
    content.tofile(other := path.with_name(f"{name}-other"))
    return other


class Scene:
    """Two models' files, and what may befall them."""

    def __init__(self, random, folder, patch):
        os.environ["JMODELS_CACHE_DIR"] = str(folder / "cache")
        first, draft = random.choice(PAIRS)
        names = {"first": first, "second": random.choice(SECOND_MODELS)}
        self.draft = draft and model_path(draft)
        self.paths = {
            role: shutil.copy(model_path(name), folder / role) for role, name in names.items()
        }
        self.versions = {role: [model_path(name)] for role, name in names.items()}
        self._other = other_weights(first)
        for path in self._other, *(versions[0] for versions in self.versions.values()):
            alone(path)
        self.threads = random.choice([1, 1, 2, 2, 3, 9])
        self.batch_size = random.choice([7, 32, 256])
        self.mishaps = Mishaps(random, patch)
        self.finished = 0

    def overwrite(self):
        self.mishaps.excuse("was changed while in use|is cut off|is empty|cannot be loaded")
        self.versions["first"].append(self._other)
        shutil.copyfile(self._other, self.paths["first"])

    def check(self, role, ask, logprobs, text, finish_reason):
        """The answer is that of one version of the file, or its start if something cut it short."""
        for path in self.versions[role]:
            whole = alone(path)[ask]
            expected = [entry["logprob"] for entry in whole.logprobs]
            if (logprobs, text, finish_reason) == (expected, whole.text, whole.finish_reason):
                self.finished += 1
                return
            is_cut = finish_reason == "abort" or (
                finish_reason == "length" and self.mishaps.has_lacked_memory
            )
            if is_cut and logprobs == expected[: len(logprobs)]:
                return
        raise AssertionError(f"{role} gave {text!r} and {finish_reason} to {ask}: {logprobs}")

    def play(self, random, client, own_events):
        """Runs the clients, with events among them. Afterwards, all must be well again."""
        events = [*self.mishaps.events(), self.overwrite, *own_events]
        events = random.sample(events, random.randrange(len(events)))
        with ThreadPoolExecutor(CLIENTS) as threads:
            clients = [threads.submit(client, Random(random.random())) for _ in range(CLIENTS)]
            while wait(clients, random.uniform(0.005, 0.1)).not_done:
                self.mishaps.end_shortage()
                if events:
                    random.choice(events)()
            for future in clients:
                future.result()
        self.mishaps.end_shortage()


def schedule(random, folder):
    unheard = []  # Exceptions in a finalizer, or on a thread that nobody waits for.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(random.choice([interval, 1e-4, 1e-5]))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "unraisablehook", unheard.append)
            patch.setattr(threading, "excepthook", unheard.append)
            scene = Scene(random, folder, patch)
            random.choice([through_python, through_python, through_the_server])(random, scene)
    except JModelsError as error:
        raise AssertionError(f"an error with no cause: {error}") from error
    finally:
        sys.setswitchinterval(interval)
    assert scene.finished
    assert not unheard, [event.exc_value for event in unheard]


def through_python(random, scene):
    def load(role):
        draft = scene.draft if role == "first" else None
        options = {"threads": scene.threads, "batch_size": scene.batch_size}
        return Model.load(scene.paths[role], draft=draft, **options)

    def check(role, ask, result):
        logprobs = [entry["logprob"] for entry in result.logprobs]
        scene.check(role, ask, logprobs, result.text, result.finish_reason)

    def client(random):
        for _ in range(REQUESTS):
            role, ask = random.choice(["first"] * 4 + ["second"]), random.choice(ASKS)
            with scene.mishaps.excusing():
                stream = ask.stream(models[role], prompt_cache=random.random() < 0.8)
                ending = random.choice(["whole", "whole", "abort", "abort", "close", "drop"])
                if ending == "drop":
                    next(stream, None)
                    continue
                if ending != "whole":
                    stopper = threading.Timer(random.uniform(0, 0.05), getattr(stream, ending))
                    stopper.start()
                    stoppers.append(stopper)
                result = stream.result()
                assert result.finish_reason != "abort" or ending != "whole"
                check(role, ask, result)

    def reopen():
        scene.mishaps.excuse("the model is closed")
        role = random.choice(list(models))
        models[role].close()
        with scene.mishaps.excusing():
            models[role] = load(role)

    models, stoppers = {role: load(role) for role in scene.paths}, []
    try:
        scene.play(random, client, [reopen, gc.collect])
        for stopper in stoppers:
            stopper.join()
        for role, model in models.items():
            ask = random.choice(ASKS)
            try:
                result = ask.stream(model).result()
            except JModelsError as error:
                assert re.search("closed|was changed", str(error)), error
                with load(role) as fresh:
                    result = ask.stream(fresh).result()
            scene.mishaps.has_lacked_memory = False
            check(role, ask, result)
    finally:
        for model in models.values():
            model.close()


def through_the_server(random, scene):
    def exchange(role, ask, is_streamed, hang_up_after=None):
        path, body = ask.request(role, is_streamed)
        with closing(HTTPConnection("127.0.0.1", ports[0], timeout=100)) as connection:
            connection.request("POST", path, json.dumps(body))
            if hang_up_after is not None:
                time.sleep(hang_up_after)
                return
            response = connection.getresponse()
            content = response.read().decode()
        has_events = is_streamed and response.status == 200
        events = re.findall(r"(?m)^data: (\{.*)", content) if has_events else [content]
        events = list(map(json.loads, events))
        for event in events:
            if "error" in event:
                raise JModelsError(event["error"]["message"])
        scene.check(role, ask, *_joined([event["choices"][0] for event in events]))

    def client(random):
        for _ in range(REQUESTS):
            role, ask = random.choice(["first"] * 3 + ["second"]), random.choice(ASKS)
            patience = random.choice([None, random.uniform(0, 0.08)])
            with scene.mishaps.excusing():
                exchange(role, ask, random.random() < 0.5, patience)

    def direct():
        try:
            assert is_listening.wait(100)
            exchange("second", ASKS[1], False)
            scene.play(random, client, [gc.collect])
            scene.mishaps.has_lacked_memory = False
            exchange("second", random.choice(ASKS), True)
            is_overwritten = len(scene.versions["first"]) > 1
            with scene.mishaps.excusing() if is_overwritten else nullcontext():
                exchange("first", random.choice(ASKS), False)
        finally:
            signal.raise_signal(signal.SIGTERM)

    def listen(*arguments):
        listener = real_listen(*arguments)
        ports.append(listener.getsockname()[1])
        is_listening.set()
        return listener

    ports, is_listening, real_listen = [], threading.Event(), server.listen
    scene.mishaps.patch.setattr(server, "listen", listen)
    options = ["--port", 0, "-t", scene.threads, "-b", scene.batch_size]
    options += ["--draft", scene.draft] if scene.draft else []
    # The server runs in this process, where the sanitizers and the mishaps reach it.
    with ThreadPoolExecutor(1) as thread, redirect_stderr(io.StringIO()) as log:
        director = thread.submit(direct)
        serve.main([*map(str, [*scene.paths.values(), *options])], standalone_mode=False)
        director.result()
    assert "Traceback" not in log.getvalue(), log.getvalue()


def _joined(choices):
    """Returns the log-probabilities, text and finish reason of a response's or a stream's."""
    logprobs, text = [], ""
    for choice in choices:
        entries = choice.get("logprobs") or {}
        logprobs += entries.get("token_logprobs") or []
        logprobs += [entry["logprob"] for entry in entries.get("content") or []]
        message = choice.get("message") or choice.get("delta") or {}
        text += choice.get("text") or message.get("content") or ""
    return logprobs, text, choices[-1]["finish_reason"]
