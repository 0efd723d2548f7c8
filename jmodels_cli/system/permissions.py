"""Who may read a file that jmodels writes: a replacement has the readers of the file before it,
and a copy has no reader that its sources lack."""

import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

if sys.platform == "win32":
    from jmodels_cli.system import windows

_ACL = "system.posix_acl_access"
_OWNER = 0o700
_OWNER_AND_GROUP = 0o770
_EVERYONE = 0o777


@dataclass(frozen=True)
class Readers:
    """The users who can read all of some files, beside the one who runs jmodels."""

    groups: frozenset[int] | None  # A reader is in all of these. None means that there is nobody.

    @staticmethod
    def of(sources: Sequence[Path], copy: Path) -> "Readers":
        """A reader must also get through each folder above a source. The folders that are above
        the copy too guard both alike."""
        common = copy.resolve().parents
        needs = {}
        for source in map(Path.resolve, sources):
            needs[source] = stat.S_IROTH
            needs |= {folder: stat.S_IXOTH for folder in source.parents if folder not in common}
        groups = set()
        for path, bit in needs.items():
            about = path.stat()
            # With an ACL, the mode's bits do not tell who is let in.
            if not about.st_mode & (bit << 3) or _acl_of(path):
                return Readers(None)
            if not about.st_mode & bit:
                groups.add(about.st_gid)
        return Readers(frozenset(groups))

    def mask(self, group: int) -> int:
        """Returns the permission bits that a file of this group may have."""
        if self.groups is None or self.groups - {group}:
            return _OWNER
        return _OWNER_AND_GROUP if self.groups else _EVERYONE


def create(path: Path, mode: int, readers: Readers) -> None:
    """Makes an empty file. The system picks its group, so it may take a second try: narrowing the
    first file would not shut out somebody who has opened it."""
    path.touch(mode, exist_ok=False)
    about = path.stat()
    if about.st_mode & _EVERYONE & ~(mask := readers.mask(about.st_gid)):
        path.unlink()
        path.touch(mode & mask, exist_ok=False)


def create_for(path: Path, old: Path) -> None:
    """Makes an empty file that nobody can read who cannot read `old`."""
    path.touch(0o600, exist_ok=False)
    if sys.platform == "win32":
        windows.copy_access_list(old, path)


def inherit(descriptor: int, old: Path, readers: Readers) -> None:
    """Gives an open file the owner, group and permissions of `old`, as far as the system allows."""
    if sys.platform == "win32":
        return
    about = old.stat()
    with suppress(OSError):
        os.fchown(descriptor, -1, about.st_gid)
    group = os.fstat(descriptor).st_gid
    mode = about.st_mode & readers.mask(group)
    acl = _acl_of(old)
    if group != about.st_gid:  # The bits of one group must not pass to another.
        shared = 0 if acl else mode & (mode >> 3) & 0o7
        mode = (mode & _OWNER) | (shared << 3) | shared
    if acl and mode != about.st_mode & _EVERYONE:  # Its entries would widen the mode again.
        acl = None
        mode &= _OWNER
    with suppress(OSError):  # Some file systems have no permissions.
        _set_acl(descriptor, acl)
        os.fchmod(descriptor, mode)
    with suppress(OSError):
        os.fchown(descriptor, about.st_uid, -1)


def narrow(copy: Path, sources: Sequence[Path]) -> None:
    """Shuts out of a stored copy whoever cannot read its sources."""
    with suppress(OSError):  # It may be another user's.
        about = copy.stat()
        mask = Readers.of(sources, copy).mask(about.st_gid)
        if about.st_mode & _EVERYONE & ~mask:
            copy.chmod(about.st_mode & mask)


def _acl_of(path: Path) -> bytes | None:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, _ACL)
    return None


def _set_acl(descriptor: int, acl: bytes | None) -> None:
    """None removes the one that a new file gets from its folder."""
    if sys.platform == "linux":
        if acl:
            os.setxattr(descriptor, _ACL, acl)
        else:
            with suppress(OSError):
                os.removexattr(descriptor, _ACL)
