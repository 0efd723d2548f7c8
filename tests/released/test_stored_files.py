"""What releases stored still opens whole. They wrote the files in data/ themselves."""

import hashlib
import json
import os
from pathlib import Path
from zipfile import ZipFile

import pytest

from jmodels_cli import Model
from raw_folder import RawFolder
from support import invoke, jmodels

DATA = Path(__file__).parent / "data"
LONG_PROMPT = "-p", "the rain " * 40, "-n", 4, "--ignore-eos", "--json"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path / "cache"


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def digest(value, length):
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:length]


def listed():
    return [(row["name"], row["kind"]) for row in json.loads(jmodels("list", "--json").stdout)]


def test_a_saved_chat_goes_on_as_it_would_have(tiny, tmp_path):
    typed = f"/load {DATA / 'chat.json'}\nand then?\n/save {tmp_path / 'chat.json'}\n"
    assert jmodels("chat", tiny(), "-n", 6, stdin=typed.encode()).returncode == 0
    assert (tmp_path / "chat.json").read_bytes() == (DATA / "chat_continued.json").read_bytes()


def test_a_half_done_batch_job_is_finished(tiny, tmp_path):
    def outcomes(lines):
        rows = map(json.loads, lines)
        return {r["id"]: r["error"] or r["response"]["body"]["choices"] for r in rows}

    whole = (DATA / "batch_output.jsonl").read_bytes().splitlines(keepends=True)
    out = put(tmp_path / "out.jsonl", b"".join(whole[:3]) + whole[3][:70])
    done = jmodels("batch", tiny(), DATA / "batch_input.jsonl", "--output", out)
    assert done.returncode == 0, done.stderr
    rows = out.read_bytes().splitlines(keepends=True)
    assert len(rows) == len(whole) and outcomes(rows) == outcomes(whole)
    assert whole[0] in rows and whole[2] in rows  # Their random ids show that they were kept.


def test_an_entry_of_the_prompt_cache_is_used(tiny, cache):
    path = tiny("lfm2")
    about = path.stat()
    identity = [(about.st_dev, about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns)]
    key = digest((1, "0.1.0", (identity, ["packed"])), 32)
    # The key names the model file's inode, so it alone is written anew.
    entry = put(cache / "prompts" / f"{key}-{'0' * 32}.zip", b"")
    with ZipFile(DATA / "prompt_cache_entry.zip") as stored, ZipFile(entry, "w") as archive:
        for name in stored.namelist():
            archive.writestr(name, key if name == "key" else stored.read(name))

    warm, cold = (
        json.loads(jmodels("run", path, *LONG_PROMPT, flag).stdout)
        for flag in ("--prompt-cache", "--no-prompt-cache")
    )
    assert warm["cached_tokens"] >= warm["prompt_tokens"] - 32
    assert warm["token_ids"] == cold["token_ids"]
    assert listed() == [("prompt-cache", "prompts")]


def released_conversion(folder, cache, content):
    """Stores a conversion under the name that it has without a record."""
    order = json.loads((DATA / "interface.json").read_text())["converted_from"]
    stamps = [(str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in map(folder.joinpath, order)]
    return put(cache / "models" / f"{folder.name}-{digest((1, stamps), 16)}-Q8_0.gguf", content)


def test_a_conversion_is_found_again(cache, tmp_path):
    folder = RawFolder.make().write(tmp_path / "mine")
    jmodels("convert", folder, tmp_path / "out.gguf")
    content = (tmp_path / "out.gguf").read_bytes()
    assert hashlib.sha256(content).hexdigest().startswith("2d68f347fb25ea03")  # 0.1.0 wrote this.
    path = released_conversion(folder, cache, content)
    assert jmodels("pull", folder).stdout == f"{path}\n"
    assert listed() == [("mine:Q8_0", "converted")]
    (folder / "chat_template.jinja").write_text("{{ 1 }}")
    assert jmodels("pull", folder).returncode == 0 and not path.exists()


def test_a_conversion_that_is_older_than_its_weights_goes(tiny, cache, tmp_path):
    folder = RawFolder.make().write(tmp_path / "mine")
    path = released_conversion(folder, cache, tiny().read_bytes())
    before = (folder / "model.safetensors").stat().st_ctime_ns - 1
    os.utime(path, ns=(before, before))
    new = Path(jmodels("pull", folder).stdout.strip())
    assert list(path.parent.iterdir()) == [new] and new != path


def test_a_conversion_is_removed_by_its_folder_or_by_its_name(tiny, cache, tmp_path):
    paths = []
    for run in "run1", "run2":
        (tmp_path / run).mkdir()
        folder = RawFolder.make().write(tmp_path / run / "ft")
        paths.append(released_conversion(folder, cache, tiny().read_bytes()))
    assert invoke("rm", folder).returncode == 0
    assert [path.exists() for path in paths] == [True, False]
    assert invoke("pull", folder).returncode == 0 and paths[0].exists()
    assert invoke("rm", "ft:Q8_0").returncode == 0
    assert listed() == [("ft:Q8_0", "converted")] and not paths[0].exists()


def test_packed_weights_are_used(tiny, cache):
    """The header is one that a release wrote. Its checksum ties the matrices to that release's."""
    source = tiny("qwen35moe", "mixed")
    header = {
        "version": 1,
        "numerics": 1,
        "layout": "d12416405b6f0916114b1d5c764b08483ba2da1ae254af4d16ed2ef307c2284b",
        "source": str(source),
        "checksum": 243277628329,
    }
    stem = hashlib.sha256(bytes(source.resolve())).hexdigest()[:32]
    path = cache / "packed" / f"{stem}-packed.weights"
    assert invoke("pack", source).returncode == 0
    content = json.dumps(header).ljust(1 << 16).encode() + path.read_bytes()[1 << 16 :]
    path.write_bytes(content)
    stamp = [
        [s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for s in map(os.stat, (source, path))
    ]
    path.with_suffix(".stamp").write_text(json.dumps(stamp))
    with Model.load(source):
        assert path.read_bytes() == content
    assert invoke("pack", source).stderr.startswith("checked")
    assert listed() == [(str(source), "packed")]


@pytest.mark.parametrize("note", [b"F16", b"F16\n"])
def test_a_download_and_its_note_need_no_request(tiny, cache, tmp_path, note):
    folder = tmp_path / "hub" / "models--acme--one"
    put(folder / "refs" / "main", b"a" * 40)
    link = folder / "snapshots" / ("a" * 40) / "m-F16.gguf"
    link.parent.mkdir(parents=True)
    link.symlink_to(put(folder / "blobs" / ("b" * 64), tiny().read_bytes()))
    put(cache / "names" / "acme--one", note)
    assert jmodels("pull", "acme/one").stdout == f"{link}\n"
    assert jmodels("rm", "acme/one").returncode == 1 and link.exists()  # It has no receipt.

    put(folder / ".jmodels-downloads", b"b" * 64 + b"\n")
    assert listed() == [("acme/one:F16", "gguf")]
    assert jmodels("rm", "acme/one").returncode == 0 and not folder.exists()


def test_a_receipt_in_a_cache_without_links(tiny, tmp_path):
    folder = tmp_path / "hub" / "models--acme--one"
    put(folder / "snapshots" / ("a" * 40) / "m-F16.gguf", tiny().read_bytes())
    put(folder / ".jmodels-downloads", b"b" * 64 + b"\nm-F16.gguf\n")
    assert listed() == [("acme/one:F16", "gguf")]
    assert jmodels("rm", "acme/one").returncode == 0 and not folder.exists()
