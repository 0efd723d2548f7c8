"""Says which of a repository's files `owner/repo[:QUANT]` means, by their names alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from jmodels_cli.files.parts import SHARD_NAME, shard_names

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")

_NAME = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:[IT]?Q\d(?:_(?:XXS|XXL|[A-Z0-9]{1,2})(?![A-Z0-9]))+|B?F16|F32|(?:MX|NV)FP4)"
)
# A model's own name may hold "MTP", so only the start of a file's name or a whole folder's counts.
_DRAFTER = re.compile(r"(^|/)((mtp|eagle3|dflash|dspark)[-_][^/]*$|mtp/)", re.IGNORECASE)


@dataclass(frozen=True)
class HubName:
    repository: str
    quant: str | None

    @staticmethod
    def parse(name: str) -> "HubName | None":
        match = _NAME.fullmatch(name)
        # `models/a.gguf` is a mistyped path far more often than a repository.
        if not match or name.endswith(".gguf"):
            return None
        return HubName(match[1], match[2] and match[2].upper())


def gguf_models(files: Sequence[str]) -> list[str]:
    """Returns the first file of each GGUF model. Drafters, projectors and importance matrices are
    no models."""
    return [file for file in _first_shards(files) if not _DRAFTER.search(file)]


def is_projector(file: str) -> bool:
    return file.endswith(".gguf") and "MMPROJ" in PurePosixPath(file).name.upper()


def gguf_drafters(files: Sequence[str]) -> list[str]:
    return [file for file in _first_shards(files) if _DRAFTER.search(file)]


def _first_shards(files: Sequence[str]) -> list[str]:
    def has_weights(name: str) -> bool:
        # A model that was made with an importance matrix may say so, beside its quantization.
        is_matrix = "IMATRIX" in name and not _QUANT.search(name.replace("F16", ""))
        return "MMPROJ" not in name and not is_matrix and not name.endswith(".IMATRIX.GGUF")

    firsts = {shard_names(file)[0] for file in files if file.endswith(".gguf")}
    return sorted(file for file in firsts if has_weights(PurePosixPath(file).name.upper()))


def stem_of(file: str) -> str:
    name = PurePosixPath(file).name
    shard = SHARD_NAME.fullmatch(name)
    return (shard[1] if shard else name.removesuffix(".gguf")).upper()


def quants_in(file: str) -> list[str]:
    return _QUANT.findall(stem_of(file))


def quant_of(file: str) -> str:
    """Returns the quantization in a model's name, or else its whole stem, in capitals. A drafter
    always goes by its stem."""
    stem = stem_of(file)
    return stem if _DRAFTER.search(file) else str(max(quants_in(file) or [stem], key=len))


def pick(models: Sequence[str], quants: Sequence[str]) -> str | None:
    """Returns the file for the first of the quantizations that has one."""
    for quant in quants:
        # A label may carry a publisher's prefix, as in UD-Q4_K_XL, or be the file's whole name.
        label = re.compile(rf"(?:^|[-./]){re.escape(quant)}(?:-\d+-OF-\d+)?\.GGUF$")
        if matches := [m for m in models if quant_of(m) == quant or label.search(m.upper())]:
            return min(matches, key=len)
    return None


def pick_named(files: Sequence[str], quants: Sequence[str]) -> str | None:
    """As `pick`, among all of a repository's files. Only its whole name picks a drafter."""
    drafters = (file for file in gguf_drafters(files) if stem_of(file) in quants)
    return pick(gguf_models(files), quants) or next(drafters, None)


def label_of(file: str, files: Sequence[str]) -> str:
    """Returns the shortest text that picks a file after the colon."""
    return quant_of(file) if pick_named(files, [quant_of(file)]) == file else stem_of(file)
