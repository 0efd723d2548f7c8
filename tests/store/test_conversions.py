"""`convert` loses no file, and the cache holds one sound conversion for each folder and type."""

import json
import os
import random
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.safetensors import read_file
from jmodels_cli.store import convert as converter
from jmodels_cli.store.convert import cached, from_gguf
from jmodels_cli.system import files
from raw_folder import WEIGHTS, RawFolder, encoder_folder, peft_adapter
from raw_gguf import RawGGUF
from support import assert_refused, assert_same_bits, invoke


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield tmp_path / "cache"
    os.umask(before)


def make_folder(name):
    Path(name).mkdir(parents=True)
    return RawFolder.make().write(Path(name))


def succeeded(*arguments):
    done = invoke(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pulled(name):
    return Path(succeeded("pull", name).strip())


def listed():
    return [(row["name"], row["kind"]) for row in json.loads(succeeded("list", "--json"))]


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def rewrite(path, content):
    """Changes a file as `cp -p` of a build with fixed times would."""
    before = path.stat()
    assert len(content) == before.st_size and content != path.read_bytes()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def retrain(path, seed=0):
    tail = np.random.default_rng(seed).normal(0, 0.2, 64).astype("<f2").tobytes()
    rewrite(path, path.read_bytes()[: -len(tail)] + tail)


def logits(path, **options):
    with Model.load(path, **options) as model:
        return model.logits([5, 6, 7])


# ---- convert's output ----


@pytest.fixture(params=["gguf", "folder"])
def source(request, tiny):
    if request.param == "folder":
        return make_folder("private/source")
    Path("private").mkdir()
    return Path(shutil.copy(tiny(), "private/source.gguf"))


def file_in(source):
    return source / WEIGHTS if source.is_dir() else source


def test_an_existing_file_is_replaced_only_with_force(source):
    (out := Path("original.gguf")).write_bytes(b"the original")
    out.chmod(0o600)
    assert_refused(invoke("convert", source, out), "original.gguf exists", "--force")
    assert out.read_bytes() == b"the original"
    succeeded("convert", source, out, "--force")
    assert GGUFFile(out).tensors and mode_of(out) == 0o600


def test_force_replaces_a_model_of_any_name_and_nothing_else(source):
    Path("model.bin").touch()
    for _ in range(2):
        succeeded("convert", source, "model.bin", "--force")
    Path("notes.txt").write_text("mine")
    assert_refused(invoke("convert", source, "notes.txt", "--force"), "not a .gguf file")


def test_the_refusal_comes_before_a_download(hub):
    Path("out.gguf").touch()
    assert_refused(invoke("convert", "acme/folder", "out.gguf"), "--force")
    assert hub.requests == []


@pytest.fixture
def meanwhile(monkeypatch):
    """Has something happen once a conversion has read its tensors."""

    def arrange(action):
        write_model = converter.write_model

        def write_and_act(*arguments):
            write_model(*arguments)
            action()

        for module in converter, from_gguf:
            monkeypatch.setattr(module, "write_model", write_and_act)

    return arrange


def test_a_file_that_appears_meanwhile_is_kept(source, meanwhile):
    meanwhile(lambda: Path("out.gguf").write_text("mine"))
    done = invoke("convert", source, "out.gguf")
    assert done.returncode == 1 and "out.gguf exists" in done.stderr
    assert Path("out.gguf").read_text() == "mine" and not files.partial_files(Path())


def test_a_source_that_changes_meanwhile_gives_no_file(source, meanwhile):
    meanwhile(lambda: retrain(file_in(source)))
    done = invoke("convert", source, "out.gguf")
    assert done.returncode == 1 and "changed while" in done.stderr
    assert not Path("out.gguf").exists()


def test_a_source_that_is_cut_short_is_an_error_and_no_crash(tmp_path):
    path = file_in(make_folder(tmp_path / "folder"))
    [tensor, *_] = read_file(path)
    os.truncate(path, 0)
    with pytest.raises(JModelsError, match="changed while"):
        tensor.floats(np.arange(1))


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_no_part_of_the_source_is_ever_replaced(tiny, link):
    model = RawGGUF.read(tiny())
    tensors = list(model.tensors.items())
    shards = [Path(f"m-0000{number}-of-00002.gguf") for number in (1, 2)]
    for path, share in zip(shards, (tensors[:3], tensors[3:]), strict=True):
        keys = model.keys | {"split.count": np.uint16(2)}
        path.write_bytes(RawGGUF(keys, dict(share), model.data).header() + model.data)
    folder = make_folder("folder")
    for source, parts in (shards[0], shards), (folder, list(folder.iterdir())):
        for part in parts:
            before = part.read_bytes()
            link(part, "out.gguf")
            assert_refused(invoke("convert", source, "out.gguf", "--force"), "the source itself")
            assert part.read_bytes() == before
            Path("out.gguf").unlink()


@pytest.mark.parametrize("is_folder_private", [False, True])
def test_no_copy_is_more_public_than_its_source(source, cache, is_folder_private):
    def modes():
        succeeded("convert", source, "out.gguf", "--force")
        succeeded("pack", source)
        copies = [Path("out.gguf"), *cache.glob("models/*"), *cache.glob("packed/*.weights")]
        assert len(copies) == 3 + source.is_dir()
        return set(map(mode_of, copies))

    succeeded("pack", source, "--policy", "dequantize")
    assert modes() == {0o644}
    if is_folder_private:
        Path("private").chmod(0o700)
    else:
        file_in(source).chmod(0o600)
    assert modes() == {0o600}
    shutil.rmtree(cache)
    Path("out.gguf").unlink()
    succeeded("pack", source, "--policy", "dequantize")
    assert modes() == {0o600}


# ---- Conversions in the cache ----


def swap_text(path, old, new):
    rewrite(path, path.read_bytes().replace(old, new))


CHANGES = {
    "weights": lambda folder: retrain(folder / WEIGHTS),
    "config": lambda folder: swap_text(folder / "config.json", b"10000.0", b"50000.0"),
    "tokenizer": lambda folder: swap_text(folder / "tokenizer.json", b"im_start", b"im_begin"),
    "template": lambda folder: swap_text(folder / "tokenizer_config.json", b"im_end", b"im_eot"),
    "a new file": lambda folder: (folder / "chat_template.jinja").write_text("{{ 1 }}"),
    "a file less": lambda folder: (folder / "generation_config.json").unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_folder_is_converted_again_and_the_stale_files_go(cache, change):
    folder = make_folder("ft")
    succeeded("pack", folder)
    cached.converted(folder, "F16", "ft")
    before = pulled(folder).read_bytes()
    CHANGES[change](folder)
    succeeded("convert", folder, "fresh.gguf")
    path = pulled(folder)
    assert before != path.read_bytes() == Path("fresh.gguf").read_bytes()
    assert sorted(file.stem for file in cache.glob("*/*")) == [path.stem] * 2  # One is its record.


def test_a_change_is_seen_where_the_file_system_keeps_no_ctime(tiny, monkeypatch):
    identity_of = files.identity_of
    for module in "jmodels_cli.system.files", "jmodels_cli.files.source":
        monkeypatch.setattr(f"{module}.identity_of", lambda file: identity_of(file)[:-1])
    for model in make_folder("ft"), Path(shutil.copy(tiny("llama", "F16"), "model.gguf")):
        succeeded("pack", model)
        before = logits(model)
        retrain(file_in(model))
        succeeded("convert", model, "fresh.gguf", "--force", "--type", "F16")
        expected = logits("fresh.gguf")
        found = logits(cached.converted(model, "F16", "ft") if model.is_dir() else model)
        assert_same_bits(found, expected)
        assert not np.array_equal(logits(model), before)


def test_a_changed_adapter_is_read_anew():
    folder, adapter = make_folder("ft"), peft_adapter().write(Path("adapter"))
    succeeded("pack", folder)
    before = logits(folder, lora=adapter)
    retrain(adapter / "adapter_model.safetensors")
    assert not np.array_equal(logits(folder, lora=adapter), before)


def test_the_same_contents_are_converted_once_and_read_only_after_a_write(monkeypatch):
    path = pulled(make_folder("ft"))
    inode = path.stat().st_ino
    reads, read = [], cached._sizes_and_crcs
    monkeypatch.setattr(cached, "_sizes_and_crcs", lambda paths: reads.append(1) or read(paths))
    assert (pulled("ft"), len(reads)) == (path, 0)
    Path("ft").rename("backup")
    shutil.copytree("backup", "ft")
    assert (pulled("ft"), pulled("ft"), len(reads)) == (path, path, 1)
    assert path.stat().st_ino == inode


@pytest.mark.parametrize("record", ["", "[]", '{"version": 1, "name": 5}', None])
def test_a_lost_record_is_written_again(cache, record):
    path = pulled(make_folder("ft"))
    [file] = cache.glob("sources/*")
    whole = file.read_bytes()
    file.unlink() if record is None else file.write_text(record)
    assert listed() == [("ft:Q8_0", "converted")]
    assert pulled("ft") == path and file.read_bytes() == whole


def test_the_stamp_covers_every_file_that_is_read(tmp_path):
    decoder = RawFolder.make()
    decoder.files["special_tokens_map.json"] = {"eos_token": "</s>"}
    decoder.files["chat_template.json"] = {"chat_template": "a"}
    decoder.files["chat_template.jinja"] = "b"
    decoder.files["additional_chat_templates/tool_use.jinja"] = "c"
    encoder = encoder_folder()
    encoder.files["modules.json"][0]["path"] = "pool"
    encoder.files["pool/config.json"] = encoder.files.pop("1_Pooling/config.json")
    folders = decoder.write(tmp_path / "decoder"), encoder.write(tmp_path / "encoder")
    opened, is_watching = set(), True

    def watch(event, arguments):
        if is_watching and event == "open":
            opened.add(Path(str(arguments[0])))

    sys.addaudithook(watch)  # It cannot be removed.
    try:
        for folder in folders:
            converter.convert(folder, tmp_path / "out.gguf", "F16", "name")
    finally:
        is_watching = False
    for folder in folders:
        read = {path for path in opened if folder in path.parents and path.is_file()}
        assert read == set(converter.source_files(folder))


def test_a_new_revision_takes_the_place_of_a_hub_models_conversion(tmp_path, cache):
    first, second = make_folder("a" * 40), make_folder("b" * 40)
    retrain(second / WEIGHTS)
    local = pulled(make_folder("acme--one"))
    cached.converted(first, "Q8_0", "acme/one")
    path = cached.converted(second, "Q8_0", "acme/one")
    assert set(cache.glob("models/*")) == {path, local}
    succeeded("rm", "acme/one")
    assert list(cache.glob("models/*")) == [local]


# ---- list and rm ----


def test_rm_of_a_folder_spares_its_namesakes(tmp_path, cache):
    for name in "run1/ft", "run2/ft", "run3/ft":
        succeeded("pack", make_folder(name))
    assert listed()[:2] == [(f"{tmp_path}/run1/ft:Q8_0", kind) for kind in ("converted", "packed")]
    assert_refused(invoke("rm", "ft"), f"did you mean {tmp_path}/run1/ft:Q8_0 or")
    assert_refused(invoke("rm", make_folder("run4/ft")), "no known conversion")
    succeeded("rm", "--packed", "run1/ft")
    succeeded("rm", "run2/ft/")
    assert len(listed()) == 3 and (tmp_path / "run2" / "ft" / WEIGHTS).exists()
    shutil.rmtree("run3")
    succeeded("rm", "run3/ft")
    assert listed() == [("ft:Q8_0", "converted")]
    succeeded("rm", "ft:q8_0")
    assert not list(cache.glob("*/*"))


def test_any_history_of_changes_leaves_one_right_conversion_for_each_folder(cache):
    generator = random.Random(0)
    folders = [make_folder(name) for name in ("a/ft", "b/ft", "c/ft:v2", "d/a--b")]
    stored = set()
    for step in range(40):
        folder = generator.choice(folders)
        action = generator.choice(["pull", "pull", "retrain", "rm"])
        if action == "retrain":
            retrain(folder / WEIGHTS, step)
        elif action == "pull":
            succeeded("convert", folder, "fresh.gguf", "--force")
            assert pulled(folder).read_bytes() == Path("fresh.gguf").read_bytes()
            stored.add(folder)
        else:
            assert invoke("rm", folder).returncode == (0 if folder in stored else 1)
            stored.discard(folder)
        assert len(list(cache.glob("models/*"))) == len(listed()) == len(stored)
    assert stored
    while rows := listed():
        succeeded("rm", rows[0][0])
        assert len(listed()) == len(rows) - 1


def test_list_and_rm_know_the_chat_history(cache):
    from prompt_toolkit.history import FileHistory

    cache.mkdir()
    (path := cache / "chat_history").write_text("mine")
    assert listed() == []
    assert_refused(invoke("rm", "chat_history"), "not in")
    path.unlink()
    FileHistory(path).store_string("a secret")
    assert listed() == [("chat_history", "history")]
    succeeded("rm", "chat_history")
    assert not path.exists()
