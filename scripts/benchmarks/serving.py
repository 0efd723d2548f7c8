"""Starts `jmodels serve` on loopback, for the scripts and tests that drive it."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[str]"
    port: int
    notices: str  # what it said before it listened

    def send(
        self, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> HTTPConnection:
        """A POST if there is a body, which is JSON unless it is bytes already."""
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


@contextmanager
def serving(model: object, *options: object) -> Iterator[Server]:
    command = [sys.executable, "-m", "jmodels_cli", "serve", model, "--port", 0, *options]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            notices = ""
            for line in process.stderr or ():
                if line.startswith("listening on"):
                    yield Server(process, int(line.rpartition(":")[2]), notices)
                    return
                notices += line
            raise RuntimeError(f"the server did not start: {notices}")
        finally:
            process.kill()
