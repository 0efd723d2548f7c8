"""A replaced file keeps its permissions and links, and a copy is no more public than its source."""

import os
import random
import stat
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

from jmodels_cli import JModelsError
from jmodels_cli.system.files import replacing
from support import invoke

ACL = "system.posix_acl_access"
STRANGER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(autouse=True)
def umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def put(path, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("old")
    path.chmod(mode)
    return path


def write(path, **options):
    """Returns the mode that the temporary file had."""
    with replacing(path, **options) as temporary:
        temporary.write_text("new")
        return mode_of(temporary)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o666, 0o755], ids=oct)
def test_a_mode_is_kept(tmp_path, mode):
    path = put(tmp_path / "file", mode)
    assert write(path) & ~mode == 0
    assert (mode_of(path), path.read_text()) == (mode, "new")


def test_a_new_file_has_the_mode_that_was_asked_for(tmp_path):
    assert write(tmp_path / "new" / "a") == mode_of(tmp_path / "new" / "a") == 0o644
    assert write(tmp_path / "b", mode=0o600) == mode_of(tmp_path / "b") == 0o600


@as_root
def test_the_owner_and_group_are_kept(tmp_path):
    path = put(tmp_path / "file", 0o640)
    os.chown(path, STRANGER, STRANGER + 1)
    write(path)
    about = path.stat()
    assert (about.st_uid, about.st_gid, mode_of(path)) == (STRANGER, STRANGER + 1, 0o640)


@as_root
def test_the_rights_of_a_group_that_cannot_be_kept_pass_to_no_other(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    path = put(tmp_path / "file", 0o664)
    os.chown(path, -1, STRANGER)
    monkeypatch.setattr(os, "fchown", refuse)
    write(path)
    assert mode_of(path) == 0o644


def let_a_stranger_in(path, name=ACL):
    """Sets user::rw-, user:STRANGER:r--, group::---, mask::r--, other::---."""
    if sys.platform != "linux":
        pytest.skip("these are Linux's ACLs")
    entries = (1, 6, -1), (2, 4, STRANGER), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, name, acl)
    except OSError:
        pytest.skip("this file system has no ACLs")
    return acl


def test_an_acl_is_kept_and_none_is_gained(tmp_path):
    shared, plain = put(tmp_path / "shared"), put(tmp_path / "plain", 0o640)
    acl = let_a_stranger_in(shared)
    write(tmp_path / "copy", sources=[shared])
    assert mode_of(tmp_path / "copy") == 0o600
    let_a_stranger_in(tmp_path, "system.posix_acl_default")
    write(shared)
    write(plain)
    assert os.getxattr(shared, ACL) == acl and ACL not in os.listxattr(plain)


def test_links_stay_and_their_target_is_written(tmp_path):
    target = put(tmp_path / "far" / "target", 0o600)
    (tmp_path / "far" / "middle").symlink_to("target")
    (link := tmp_path / "link").symlink_to("far/middle")
    write(link)
    assert link.readlink() == Path("far/middle") and (tmp_path / "far" / "middle").is_symlink()
    assert (target.read_text(), mode_of(target)) == ("new", 0o600)
    target.unlink()
    write(link, overwrite=False)
    assert link.is_symlink() and target.read_text() == "new"


@pytest.mark.parametrize("target", ["link", "unmounted/file"])
def test_a_link_that_leads_nowhere_is_refused(tmp_path, target):
    (link := tmp_path / "link").symlink_to(target)
    with pytest.raises(JModelsError, match="cannot write"):
        write(link)
    assert link.is_symlink() and list(tmp_path.iterdir()) == [link]


def test_another_hard_link_keeps_the_old_contents(tmp_path, caplog):
    path = put(tmp_path / "file")
    os.link(path, tmp_path / "backup")
    write(path)
    assert (path.read_text(), (tmp_path / "backup").read_text()) == ("new", "old")
    assert "hard links" in caplog.text


def test_a_read_only_file_is_refused(tmp_path, monkeypatch):
    path = put(tmp_path / "file", 0o444)
    if os.geteuid() == 0:  # Root may write any file, as with the shell's `>`.
        write(path)
        assert mode_of(path) == 0o444
        put(path, 0o444)
        monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(JModelsError, match="read-only"):
        write(path)
    assert path.read_text() == "old"


def test_a_pipe_and_a_stream_that_goes_to_a_file_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    log = put(tmp_path / "log")
    with log.open("a") as stream:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{stream.fileno()}")
        for name in "pipe", "stdout":
            with pytest.raises(JModelsError, match="not a regular file"):
                write(tmp_path / name)
    assert (tmp_path / "pipe").is_fifo() and log.read_text() == "old"


def test_a_file_that_comes_during_the_write_is_kept(tmp_path):
    with (
        pytest.raises(JModelsError, match="exists"),
        replacing(tmp_path / "file", overwrite=False),
    ):
        put(tmp_path / "file")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_so_is_a_source_that_is_moved_there(tmp_path):
    source = put(tmp_path / "source")
    with (
        pytest.raises(JModelsError, match="the source itself"),
        replacing(tmp_path / "file", sources=[source]),
    ):
        source.rename(tmp_path / "file")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("folder", "file", "copy"),
    [
        (0o755, 0o644, 0o644),
        (0o755, 0o444, 0o644),
        (0o711, 0o644, 0o644),
        (0o755, 0o640, 0o640),
        (0o750, 0o644, 0o640),
        (0o755, 0o600, 0o600),
        (0o700, 0o644, 0o600),
    ],
    ids=oct,
)
def test_the_mode_of_a_copy(tmp_path, folder, file, copy):
    source = put(tmp_path / "folder" / "inner" / "source", file)
    (tmp_path / "folder").chmod(folder)
    (link := tmp_path / "link").symlink_to(source)
    for out in tmp_path / "new", put(tmp_path / "old"):
        assert write(out, sources=[put(tmp_path / "public"), link]) & ~copy == 0
        assert mode_of(out) == copy


@as_root
def test_nobody_reads_a_copy_who_cannot_read_its_source(tmp_path, monkeypatch):
    """The kernel is the judge, for users in each choice of two groups."""

    def is_readable(path, groups):
        before = os.getgroups()
        os.setgroups(groups)
        os.setegid(STRANGER + 9)
        os.seteuid(STRANGER)
        try:
            return os.access(path, os.R_OK, effective_ids=True)
        finally:
            os.seteuid(0)
            os.setegid(0)
            os.setgroups(before)

    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    generator, readable = random.Random(0), 0
    for number in range(150):
        source, copy = put(Path(f"{number}/source")), Path(f"copy-{number}")
        for path in source, source.parent, *([put(copy)] if number % 2 else []):
            os.chown(path, 0, generator.choice([0, STRANGER]))
            path.chmod(generator.choice([0o700, 0o750, 0o705, 0o711, 0o755, 0o755]))
        write(copy, sources=[source])
        for groups in [], [0], [STRANGER], [0, STRANGER]:
            if is_readable(copy, groups):
                readable += 1
                assert is_readable(source, groups), number
    assert readable > 20


def test_embed_writes_through_a_link_to_a_private_file(tiny, tmp_path):
    index = put(tmp_path / "index.npy", 0o600)
    with index.open("wb") as file:
        np.save(file, np.zeros((3, 2), "f"))
    (link := tmp_path / "link.npy").symlink_to(index)
    assert invoke("embed", tiny("bert"), "-o", link, stdin=b"rain\n").returncode == 0
    assert link.is_symlink() and mode_of(index) == 0o600 and len(np.load(index)) == 1
