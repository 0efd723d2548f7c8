"""Hub names, through the real client and a mock hub on loopback."""

import hashlib
import json
import shutil
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest

from jmodels_cli.store.names import HubName
from mock_hub import REPOSITORIES
from random_model import as_type, write_model
from raw_folder import RawFolder
from raw_gguf import RawGGUF
from support import COMMAND, assert_refused, invoke, jmodels
from tiny import TINY


def chosen(name):
    return pulled(name).name


def pulled(name):
    done = invoke("pull", name)
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip())


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("acme/many", "m-Q4_K_M.gguf"),
        ("hf.co/acme/many:q8_0", "m.Q8_0.gguf"),
        ("acme/many:F16", "m-F16.gguf"),
        ("acme/many:UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("acme/eight", "m-q8_0.gguf"),
        ("acme/one", "model.gguf"),
        ("acme/drafted", "x-MTP-UD-Q4_K_XL.gguf"),
        ("acme/drafted:mtp-x-Q8_0", "mtp-x-Q8_0.gguf"),
        ("acme/small:iq2_xxs", "m-IQ2_XXS-imatrix.gguf"),
        ("acme/small:IQ3_XXS", "m-UD-IQ3_XXS.gguf"),
    ],
)
def test_the_right_file_and_no_other_is_downloaded(hub, name, file):
    assert chosen(name) == file
    assert {Path(path).name for path in hub.requests if "/resolve/" in path} == {file}


@pytest.mark.parametrize("name", ["acme/many", "acme/many:F16", "acme/eight", "acme/one"])
def test_a_pulled_name_makes_no_request(hub, name):
    path = pulled(name)
    hub.requests.clear()
    assert (pulled(name), hub.requests) == (path, [])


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
    assert pulled("acme/one").read_bytes().startswith(hub.model)
    assert hub.downloads[0][1] == 0 < hub.downloads[1][1]


def test_a_download_that_fills_the_disk(hub, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # The limit would cut those files short.
    assert_refused(jmodels("pull", "acme/one", limits={"RLIMIT_FSIZE": 70_000}), "too large")
    assert listed() == [("acme/one", "incomplete")]
    assert pulled("acme/one").read_bytes().startswith(hub.model)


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


def offer_folder(hub, tmp_path, **config):
    model = RawFolder.make()
    model.files["config.json"] |= config
    hub.contents = {path.name: path.read_bytes() for path in model.write(tmp_path / "s").iterdir()}


def test_without_links_a_download_is_stored_once_listed_and_deleted(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.are_symlinks_supported", lambda *_: False)
    path = pulled("acme/one")
    assert not path.is_symlink() and not any(tmp_path.glob("hub/*/blobs/*"))
    assert listed() == [("acme/one:MODEL", "gguf")] and pulled("acme/one") == path
    assert invoke("rm", "acme/one").returncode == 0 and not any(tmp_path.glob("hub/models--*"))


def test_without_links_another_programs_revision_is_not_ours(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.are_symlinks_supported", lambda *_: False)
    ours = pulled("acme/one")
    hub.commit = "b" * 40
    theirs = fetched_by_another_program("acme/one", ours.name)
    assert invoke("rm", "acme/one").returncode == 0
    assert theirs.exists() and not ours.exists() and listed() == []


def test_a_download_is_kept_in_a_cache_that_has_no_links(hub, tmp_path):
    offer_folder(hub, tmp_path)
    theirs = fetched_by_another_program("acme/folder", "config.json")
    theirs.resolve().replace(theirs)
    pulled("acme/folder")
    assert invoke("rm", "acme/folder").returncode == 0 and theirs.exists()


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
    for command in "info", "pull":
        assert_refused(invoke(command, name), words)
    assert not any("/resolve/" in path for path in hub.requests)


def test_a_note_that_led_to_a_drafter_heals(hub, tmp_path):
    drafter = fetched_by_another_program("acme/drafted", "mtp-x-Q8_0.gguf")
    note = tmp_path / "jmodels" / "names" / "acme--drafted"
    note.parent.mkdir(parents=True)
    note.write_text("Q8_0")
    assert chosen("acme/drafted") == "x-MTP-UD-Q4_K_XL.gguf" and note.read_text() == "Q4_K_XL\n"
    assert listed() == [("acme/drafted:Q4_K_XL", "gguf")]
    assert invoke("rm", "acme/drafted").returncode == 0 and drafter.exists()


@pytest.mark.parametrize("text", ["Q4_K_M", "Q4_K_M\n"])
def test_a_note_makes_no_download_ours(hub, tmp_path, text):
    theirs = [fetched_by_another_program("acme/many", f"m-{q}.gguf") for q in ("Q4_K_M", "F16")]
    note = tmp_path / "jmodels" / "names" / "acme--many"
    note.parent.mkdir(parents=True)
    note.write_text(text)
    assert_refused(invoke("rm", "acme/many"), "not in", "models--acme--many")
    ours = pulled("acme/many:Q8_0")
    assert invoke("rm", "acme/many").returncode == 0
    assert all(path.exists() for path in theirs) and not ours.exists()


def test_a_label_removes_one_of_two_models_with_the_same_quantization(hub, monkeypatch):
    monkeypatch.setitem(REPOSITORIES, "acme/one", ["base-Q8_0.gguf", "chat-Q8_0.gguf"])
    base, chat = pulled("acme/one:base-Q8_0"), pulled("acme/one:chat-Q8_0")
    assert invoke("rm", "acme/one:chat-Q8_0").returncode == 0
    assert base.exists() and not chat.exists()


def test_a_pulled_name_keeps_its_file_when_the_owner_commits(hub):
    names = "acme/many", "acme/many:F16", "acme/many:Q8_0"
    paths = [pulled(names[0]), pulled(names[1])]
    hub.commit = "b" * 40
    paths.append(pulled(names[2]))
    fetched_by_another_program("acme/many", "m-F16.gguf")
    hub.requests.clear()
    assert (list(map(pulled, names)), hub.requests) == (paths, [])
    assert [path.parent.name[0] for path in paths] == ["a", "a", "b"]


def offer_shards(hub, tiny):
    model, names = RawGGUF.read(tiny()), REPOSITORIES["acme/shards"]
    tensors = list(model.tensors.items())
    for name, share in zip(names, (tensors[:3], tensors[3:]), strict=True):
        keys = model.keys | {"split.count": np.uint16(2)}
        hub.contents[name] = RawGGUF(keys, dict(share), model.data).header() + model.data


def test_shards_come_from_one_revision(hub, tiny):
    offer_shards(hub, tiny)
    hub.next_commit = "b" * 40
    first = pulled("acme/shards")
    assert len(list(first.parent.iterdir())) == 2 and not any("bbb" in r for r in hub.requests)


def test_wrong_bytes_of_the_right_length_are_not_kept(hub, tmp_path):
    hub.corrupts = True
    assert_refused(invoke("pull", "acme/one"), "SHA-256")
    assert listed() == []
    hub.corrupts, right = False, hub.model + f"model.gguf {hub.commit}".encode()
    [blobs] = tmp_path.glob("hub/models--*/blobs")
    (blobs / f"{hashlib.sha256(right).hexdigest()}.incomplete").write_bytes(b"a damaged start")
    assert pulled("acme/one").read_bytes() == right


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.slow
def test_a_busy_hub_is_asked_again(hub, method):
    hub.failures[method] = [429, 503, 500]
    assert chosen("acme/one") == "model.gguf" and not hub.failures[method]


def test_it_waits_as_long_as_the_rate_limit_says(hub, monkeypatch):
    waits = []
    monkeypatch.setattr("jmodels_cli.store.hub.time", SimpleNamespace(sleep=waits.append))
    hub.failures["HEAD"], hub.busy_headers = [429], {"RateLimit": '"resolvers";r=0;t=137'}
    assert chosen("acme/one") == "model.gguf" and waits == [137]


def test_a_request_that_times_out_is_made_again(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.failures["HEAD"] = [None]
    assert chosen("acme/one") == "model.gguf" and not hub.failures["HEAD"]


def model_bytes(tmp_path, **keys):
    return write_model(
        tmp_path / "m", TINY["llama"], as_type("Q8_0"), lambda k, _: k.update(keys)
    ).read_bytes()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"general.architecture": "rwkv7"}, "unknown architecture 'rwkv7'"),
        ({"tokenizer.ggml.model": "t5"}, "unknown tokenizer"),
        ({"llama.attention.clamp_kqv": 8.0}, "clamp_kqv"),
        ({"general.type": "adapter"}, "--lora"),
    ],
)
def test_a_download_that_would_not_run_never_starts(hub, tmp_path, keys, words):
    hub.model = model_bytes(tmp_path, **keys)
    for command in ["pull", "acme/one"], ["run", "acme/one", "hi"]:
        assert_refused(invoke(*command), "was not downloaded", words)
    assert hub.downloads == listed() == []


def test_nor_does_one_of_safetensors(hub, tmp_path):
    offer_folder(hub, tmp_path, model_type="mamba")
    assert_refused(invoke("pull", "acme/folder"), "unknown architecture 'mamba'")
    offer_folder(hub, tmp_path, intermediate_size=48)
    assert_refused(invoke("pull", "acme/folder"), "metadata implies")
    assert hub.downloads == []


def test_nor_does_one_that_has_no_room(hub, monkeypatch):
    """A model that is larger than memory needs room for its packed file too."""
    monkeypatch.setattr("jmodels_cli.store.resolving.free_memory", lambda: 1000)
    for command, free in (["pull"], 1000), (["run", "-p", "hi"], len(hub.model) + 1000):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        assert_refused(invoke(*command, "acme/one"), "of disk space")
    assert hub.downloads == []
    assert "will run from the disk" in invoke("pull", "acme/one").stderr


def described(name):
    done = invoke("info", name, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_info_lists_each_quantization_from_its_header(
    hub, tiny, tmp_path, monkeypatch, takes_ranges
):
    hub.takes_ranges = takes_ranges
    hub.model = model_bytes(tmp_path, **{"general.description": "long " * 60_000})
    hub.contents = {
        "m-BF16.gguf": model_bytes(tmp_path, **{"general.architecture": "rwkv7"}),
        "m-F16.gguf": tiny("llama3", "F32").read_bytes(),
        "m.Q8_0.gguf": b"<html>",
    }
    monkeypatch.setattr("jmodels_cli.measure.describe.free_memory", lambda: 260 << 20)
    facts = described("acme/many")
    rows = {row["name"].partition(":")[2]: row for row in facts["quantizations"]}
    assert {name: (row["runs"], row["fits"]) for name, row in rows.items()} == {
        "BF16": (False, None),
        "F16": (True, False),
        "Q4_K_M": (True, True),
        "Q4_K_XL": (True, True),
        "Q8_0": (False, None),
    }
    assert "rwkv7" in rows["BF16"]["reason"] and rows["F16"]["bytes"] == len(
        hub.contents["m-F16.gguf"]
    )
    assert (facts["architecture"], facts["downloaded"], hub.downloads) == ("llama", False, [])
    assert "does not fit" in invoke("info", "acme/many").stdout


@pytest.mark.parametrize("name", ["acme/shards:Q8_0", "acme/folder:Q5_0"])
def test_the_headers_say_what_the_whole_files_do(hub, tiny, tmp_path, name):
    offer_folder(hub, tmp_path)
    offer_shards(hub, tiny)
    before = described(name)
    assert hub.downloads == [] and pulled(name)
    hub.requests.clear()
    changed = {key for key, value in described(name).items() if before[key] != value}
    assert changed - {"free_bytes", "path"} == {"downloaded"} and hub.requests == []


def test_rm_frees_a_blob_in_the_shared_store_or_says_that_it_stays(hub, tmp_path):
    content = tmp_path / "hub" / "blobs" / "cc" / ("c" * 64)
    content.parent.mkdir(parents=True)
    for blob in [pulled(name).resolve() for name in ("acme/one", "acme/many")]:
        blob.replace(content)
        blob.symlink_to(content)
    assert "stays" in invoke("rm", "acme/one").stderr and content.exists()
    assert "stays" not in invoke("rm", "acme/many").stderr and not content.exists()


def test_an_existing_path_wins(hub, tmp_path, monkeypatch):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme/many").write_bytes(hub.model)
    monkeypatch.chdir(tmp_path)
    assert (chosen("acme/many"), hub.requests) == ("many", [])


@pytest.mark.parametrize("name", ["models/a.gguf", "./a/b", "/a/b", "a/b/c", "a"])
def test_what_looks_like_a_path_is_not_sent_to_the_hub(name):
    assert HubName.parse(name) is None
