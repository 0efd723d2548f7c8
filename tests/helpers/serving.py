"""Starts `jmodels serve` on loopback, for the scripts and tests that drive it."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any

START = """import os
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The command sets this before NumPy loads.
if size := {}:
    from jmodels_cli.engine import memory
    memory.HEADROOM = memory.RESERVE = 0
    memory.physical_memory = lambda: size
from jmodels_cli.commands import main
from jmodels_cli.serving import endpoint, ollama_api, server
for name, value in {}.items():
    [module] = [each for each in (endpoint, ollama_api, server) if hasattr(each, name)]
    setattr(module, name, value)
main()"""


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[str]"
    port: int
    notices: str  # This is what it printed before it listened.
    lines: list[str]  # These are the lines that it has printed since.
    reader: threading.Thread

    def complaints(self) -> str:
        """Waits for the server to end, and returns what it printed beside its log of requests."""
        self.process.wait(60)
        self.reader.join()
        return "".join(
            line for line in self.lines if not re.match(r"[-\d]+ [:\d]+ (\w+ /|(un)?loaded )", line)
        )

    def send(
        self, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> HTTPConnection:
        """Sends a GET, or a POST if there is a body. A body that is not bytes goes as JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection = HTTPConnection("127.0.0.1", self.port, timeout=600)
        connection.request("GET" if data is None else "POST", path, data, headers or {})
        return connection

    def ask(
        self, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> tuple[int, Any]:
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)


def _read(stream: Iterator[str], lines: list[str]) -> None:
    """Keeps the pipe from filling up, which would stop the server."""
    for line in stream:
        lines.append(line)


@contextmanager
def serving(*arguments: object, memory: int = 0, **limits: float) -> Iterator[Server]:
    """Runs a server until the block ends. `limits` replace constants of its modules, by name.
    With `memory`, it takes that many bytes for all that weights and caches can have."""
    command = [sys.executable, "-c", START.format(memory, limits), "serve", "--port", 0, *arguments]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            notices = ""
            for line in process.stderr or ():
                if line.startswith("listening on"):
                    lines: list[str] = []
                    reader = threading.Thread(target=_read, args=(process.stderr, lines))
                    reader.start()
                    yield Server(process, int(line.rpartition(":")[2]), notices, lines, reader)
                    process.kill()
                    reader.join()
                    return
                notices += line
            raise RuntimeError(f"the server did not start: {notices}")
        finally:
            process.kill()
