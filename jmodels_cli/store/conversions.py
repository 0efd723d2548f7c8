"""The conversions in the cache folder, and what each was made from.

A conversion is `models/NAME-DIGEST-TYPE.gguf`, and its record is the JSON file of that name in
`sources/`. NAME alone cannot tell whose it is, since many folders are called `final`. Its projector
lies beside it, as `NAME-DIGEST-TYPE.mmproj`, once a picture has called for one.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.parts import read_json
from jmodels_cli.options import CONVERT_TYPES
from jmodels_cli.store.cache_folder import (
    cache_folder,
    converted_folder,
    packed_files,
    remove_packed_file,
)
from jmodels_cli.system.files import own_files, replacing

RECORD_VERSION = 1
_FILE_NAME = re.compile(rf"(?s)(.+)-([0-9a-f]{{16}})-({'|'.join(CONVERT_TYPES)})\.gguf")


@dataclass(frozen=True)
class Conversion:
    """Without a record, it has only what its file's name says."""

    path: Path
    name: str  # It is owner/repo, or the last part of a folder's path.
    digest: str
    type_name: str
    folder: str = ""  # This is the real path of a folder that the user named.
    stamp: str = ""  # It changes with any write to the source files.
    checksum: str = ""  # It changes only with their contents.
    converter: int = 1  # This version of the converter would write the same file.

    @staticmethod
    def at(path: Path) -> "Conversion | None":
        if not (match := _FILE_NAME.fullmatch(path.name)):
            return None
        stem, digest, type_name = match.groups()
        with suppress(JModelsError, OSError):
            record = read_json(_record_of(path))
            fields = [record.get(key) for key in ("name", "folder", "stamp", "checksum")]
            texts = [field for field in fields if isinstance(field, str)]
            if record.get("version") == RECORD_VERSION and texts == fields:
                name, folder, stamp, checksum = texts
                converter = version if isinstance(version := record.get("converter"), int) else 1
                return Conversion(path, name, digest, type_name, folder, stamp, checksum, converter)
        return Conversion(path, stem.replace("--", "/", 1), digest, type_name)

    def save_record(self) -> bool:
        """Says whether it could. The cache may be read-only."""
        record = {
            "version": RECORD_VERSION,
            "name": self.name,
            "folder": self.folder,
            "stamp": self.stamp,
            "checksum": self.checksum,
            "converter": self.converter,
        }
        with suppress(JModelsError):
            with replacing(_record_of(self.path)) as temporary:
                temporary.write_text(json.dumps(record), "utf-8")
            return True
        return False


def stored_conversions() -> list[Conversion]:
    paths = own_files(converted_folder(), _FILE_NAME.pattern)
    return list(filter(None, map(Conversion.at, paths)))


def conversion_path(name: str, digest: str, type_name: str) -> Path:
    return converted_folder() / f"{name.replace('/', '--')}-{digest}-{type_name}.gguf"


def projector_of(conversion: Path) -> Path:
    return conversion.with_suffix(".mmproj")


def remove_conversion(path: Path) -> None:
    """Its packed weights and its projector go too, since they are of no use without it."""
    for packed in packed_files(path):
        remove_packed_file(packed)
    projector_of(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)
    _record_of(path).unlink(missing_ok=True)


def _record_of(conversion: Path) -> Path:
    return cache_folder() / "sources" / conversion.with_suffix(".json").name
