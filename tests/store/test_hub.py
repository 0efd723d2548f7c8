"""Hub names, through the real client and a mock hub on loopback."""

import hashlib
import json
import re
import shutil
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from jmodels_cli.store.hub import HubName
from support import COMMAND, assert_refused, invoke, jmodels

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
    "acme/none": ["README.md"],
    "acme/floats": ["config.json", "model.safetensors"],
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        repository = re.search(r"acme/\w+", self.path)
        repository = repository and repository[0]
        if repository == "acme/gated":
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif repository not in REPOSITORIES:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif self.path.startswith("/api/"):
            files = [
                {"type": "file", "path": f, "size": 1, "oid": "0"} for f in REPOSITORIES[repository]
            ]
            self.reply(200, json.dumps(files).encode(), {})
        else:
            tag = hashlib.sha256(self.path.encode()).hexdigest()
            headers = {"ETag": f'"{tag}"', "X-Repo-Commit": "a" * 40}
            start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
            self.server.starts += [start] * (self.command == "GET")
            self.reply(206 if start else 200, self.server.model[start:], headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET" and self.server.stall and "/resolve/" in self.path:
            self.wfile.write(body[:-1000])
            self.server.released.wait(60)
        elif self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.model, server.requests, server.starts = tiny().read_bytes(), [], []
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


def chosen(name):
    done = invoke("info", name, "--json")
    assert done.returncode == 0, done.stderr
    return Path(json.loads(done.stdout)["path"]).name


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("acme/many", "m-Q4_K_M.gguf"),
        ("hf.co/acme/many:q8_0", "m.Q8_0.gguf"),
        ("acme/many:F16", "m-F16.gguf"),
        ("acme/many:UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("acme/eight", "m-q8_0.gguf"),
        ("acme/one", "model.gguf"),
    ],
)
def test_the_right_file_and_no_other_is_downloaded(hub, name, file):
    assert chosen(name) == file
    assert {Path(path).name for path in hub.requests if "/resolve/" in path} == {file}


@pytest.mark.parametrize("name", ["acme/many", "acme/many:F16", "acme/eight", "acme/one"])
def test_a_pulled_name_makes_no_request(hub, name):
    pulled = Path(invoke("pull", name).stdout.strip())
    hub.requests.clear()
    assert (chosen(name), hub.requests) == (pulled.name, [])


@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_stopped_download_goes_on_from_where_it_was(hub, tmp_path, ending):
    hub.model, hub.stall = hub.model + bytes(25 << 20), True  # the client writes 10 MiB at a time
    with subprocess.Popen([*COMMAND, "pull", "acme/one"]) as process:
        while not any(part.stat().st_size for part in tmp_path.rglob("*.incomplete")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(ending)
    assert listed() == [("acme/one", "incomplete")]
    hub.stall = False
    assert Path(invoke("pull", "acme/one").stdout.strip()).read_bytes() == hub.model
    assert hub.starts[0] == 0 < hub.starts[1]


def test_a_download_that_fills_the_disk(hub):
    assert_refused(jmodels("pull", "acme/one", limits={"RLIMIT_FSIZE": 20_000}), "too large")
    assert listed() == [("acme/one", "incomplete")]
    assert Path(invoke("pull", "acme/one").stdout.strip()).read_bytes() == hub.model


def listed():
    return [(row["name"], row["kind"]) for row in json.loads(invoke("list", "--json").stdout)]


def test_list_and_rm(hub, tmp_path):
    for name in "acme/many", "acme/many:q8_0", "acme/one":
        invoke("pull", name)
    assert [name for name, _ in listed()] == [
        "acme/many:Q4_K_M",
        "acme/many:Q8_0",
        "acme/one:MODEL",
    ]
    assert invoke("rm", "hf.co/acme/many:q8_0", "acme/one").returncode == 0
    assert listed() == [("acme/many:Q4_K_M", "gguf")]
    [blob] = tmp_path.glob("hub/models--*/blobs/*")
    assert_refused(invoke("rm", blob), "your own file")
    assert_refused(invoke("rm", "acme/many:F16"), "not in")
    assert chosen("acme/many") == "m-Q4_K_M.gguf"


def fetched_by_another_program(repository, file):
    return Path(huggingface_hub.hf_hub_download(repository, file))


def test_what_others_put_in_the_hubs_cache_is_never_listed_or_deleted(hub, tmp_path):
    theirs = fetched_by_another_program("acme/many", "m-Q4_K_M.gguf")
    assert chosen("acme/many") == theirs.name and listed() == []
    assert_refused(invoke("rm", "acme/many"), "not in")

    ours = Path(invoke("pull", "acme/many:F16").stdout.strip())
    converted_by_hand = ours.with_name("mine-F16.gguf")
    converted_by_hand.write_bytes(hub.model)
    assert listed() == [("acme/many:F16", "gguf")]
    assert invoke("rm", "acme/many").returncode == 0
    assert theirs.exists() and converted_by_hand.exists() and not ours.exists()

    notes = Path(invoke("pull", "acme/one").stdout.strip()).parents[2] / "notes.md"
    notes.write_text("mine")
    assert invoke("rm", "acme/one").returncode == 0 and notes.exists() and listed() == []


def test_a_file_that_another_program_downloads_again_is_not_ours(hub):
    folder = Path(invoke("pull", "acme/many").stdout.strip()).parents[2]
    (folder / "refs" / "notes.md").write_text("mine")
    assert invoke("rm", "acme/many").returncode == 0 and (folder / "refs" / "notes.md").exists()
    fetched_by_another_program("acme/many", "m-Q4_K_M.gguf")
    assert listed() == []

    shutil.rmtree(folder)  # Our note of the bare name outlives the folder.
    fetched_by_another_program("acme/many", "m-Q4_K_M.gguf")
    assert listed() == []


def test_a_users_link_and_a_file_with_a_notes_name_are_kept(hub, tmp_path):
    theirs = tmp_path / "jmodels" / "names" / "acme--one"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("mine")
    link = Path(invoke("pull", "acme/one").stdout.strip()).with_name("data")
    link.symlink_to(tmp_path)
    assert invoke("rm", "acme/one").returncode == 0
    assert link.is_symlink() and theirs.read_text() == "mine"


def test_a_download_is_kept_in_a_cache_that_has_no_links(hub):
    theirs = fetched_by_another_program("acme/floats", "config.json")
    theirs.resolve().replace(theirs)
    invoke("pull", "acme/floats")
    assert invoke("rm", "acme/floats").returncode == 0 and theirs.exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("acme/many:Q5_0", "BF16, F16, Q4_K_M, Q4_K_XL, Q8_0"),
        ("acme/floats:IQ2_M", "convert only to"),
        ("acme/gated", "hf auth login"),
        ("acme/absent", "neither a path nor"),
        ("acme/none", "no GGUF or safetensors"),
    ],
)
def test_refusals(hub, name, words):
    assert_refused(invoke("info", name), words)
    assert not any("/resolve/" in path for path in hub.requests)


def test_an_existing_path_wins(hub, tmp_path, monkeypatch):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme/many").write_bytes(hub.model)
    monkeypatch.chdir(tmp_path)
    assert (chosen("acme/many"), hub.requests) == ("many", [])


@pytest.mark.parametrize("name", ["models/a.gguf", "./a/b", "/a/b", "a/b/c", "a"])
def test_what_looks_like_a_path_is_not_sent_to_the_hub(name):
    assert HubName.parse(name) is None
