"""A Hugging Face hub on loopback, which the real client is pointed at."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
from huggingface_hub import constants

from raw_folder import RawFolder

REPOSITORIES = {
    "acme/many": [
        "m-BF16.gguf",
        "m-F16.gguf",
        "m-Q4_K_M.gguf",
        "m.Q8_0.gguf",
        "m-UD-Q4_K_XL.gguf",
        "mmproj-Q5_0.gguf",
    ],
    "acme/eight": ["m-f16.gguf", "m-q8_0.gguf"],
    "acme/one": ["model.gguf"],
    "acme/drafted": [
        "MTP/x-Q8_0.gguf",
        "dflash-x-Q4_K_M.gguf",
        "imatrix_acme.gguf",
        "mtp-x-Q8_0.gguf",
        "x-MMPROJ-Q8_0.gguf",
        "x-MTP-UD-Q4_K_XL.gguf",
    ],
    "acme/small": ["m-IQ2_XS.gguf", "m-IQ2_XXS-imatrix.gguf", "m-UD-IQ3_XXS.gguf"],
    "acme/shards": [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)],
    "acme/folder": list(RawFolder.make().files),
    "acme/none": ["README.md"],
    "acme/floats": ["config.json", "model.safetensors"],
}


class Hub(BaseHTTPRequestHandler):
    """A file is `server.contents` of its name, or else the tiny model with its name appended."""

    def do_GET(self):
        server, repository = self.server, re.search(r"acme/\w+", self.path)
        server.requests.append(self.path)
        repository = repository and repository[0]
        if server.failures.get(self.command):
            if status := server.failures[self.command].pop():
                self.reply(status, b"", server.busy_headers)
            else:
                server.released.wait(1)  # The client gives up first.
        elif repository == "acme/gated":
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif repository not in REPOSITORIES:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif self.path.startswith("/api/"):
            files = [
                {"type": "file", "path": f, "size": 1, "oid": "0"} for f in REPOSITORIES[repository]
            ]
            self.reply(200, json.dumps(files).encode(), {})
        else:
            self.send_file(*self.path.partition("/resolve/")[2].split("/", 1))

    do_HEAD = do_GET

    def send_file(self, revision, name):
        server = self.server
        commit = server.commit if revision == "main" else revision
        body = server.contents.get(name) or server.model + f"{name} {commit}".encode()
        headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Repo-Commit": commit}
        start, last = re.search(r"(\d+)-(\d*)", self.headers.get("Range", "0-")).groups()
        if self.command == "GET" and not last:
            server.downloads.append((name, int(start)))
            body = body[:-1] + b"?" if server.corrupts else body
        if server.next_commit and self.command == "GET":
            server.commit = server.next_commit
        is_part = (int(start) or last) and server.takes_ranges
        body = body[int(start) : int(last or len(body)) + 1] if is_part else body
        self.reply(206 if is_part else 200, body, headers, stalls=server.stall and not last)

    def reply(self, status, body, headers, stalls=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[:-1000] if stalls else body)
            self.server.released.wait(60 * stalls)

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.model, server.requests, server.downloads = model.read_bytes(), [], []
        server.contents, server.failures, server.corrupts, server.takes_ranges = {}, {}, False, True
        server.busy_headers = {"Retry-After": "0"}
        server.commit, server.next_commit = "a" * 40, None
        server.stall, server.released = False, threading.Event()
        monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path / "jmodels"))
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN":
            monkeypatch.delenv(name, raising=False)
        # In this process, the client has already read the environment.
        address = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        huggingface_hub.close_session()
        assert huggingface_hub.hf_hub_url("acme/one", "model.gguf").startswith(endpoint)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.released.set()
        server.shutdown()
        huggingface_hub.close_session()
