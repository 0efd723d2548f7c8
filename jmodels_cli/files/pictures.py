"""Pictures as people save them, and the upright RGB pixels that a model gets of each.

Pillow is imported with the first picture, so text never waits for it.
"""

import base64
import hashlib
import io
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Union

from jmodels_cli.errors import JModelsError, OutOfMemoryError, first_line
from jmodels_cli.system import forks
from jmodels_cli.system.text import reading

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 120_000_000
MAX_PICTURES = 256  # In one conversation.
MAX_FILE_BYTES = 256 << 20
REMEMBERED_FILES = 1024
HASHED_PIXELS = 1 << 20  # So many are copied at a time.

_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "WEBP": rb"(?s)RIFF.{4}WEBP",
    "GIF": rb"GIF8[79]a",
}
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)

Size = tuple[int, int]  # The width comes first.
Given = Union[str, "os.PathLike[str]", bytes, "Image"]


def format_of(start: bytes) -> str | None:
    return next((name for name, magic in _SIGNATURES.items() if re.match(magic, start)), None)


def is_picture_file(name: str | os.PathLike[str]) -> bool:
    """A pipe is left unread."""
    with suppress(OSError, ValueError):
        if Path(name).is_file():
            with Path(name).open("rb") as file:
                return format_of(file.read(16)) is not None
    return False


def check_count(pictures: int) -> None:
    if pictures > MAX_PICTURES:
        raise JModelsError(f"there are more than {MAX_PICTURES} pictures, which is the limit")


class Picture:
    """A picture that is known to decode. It holds its file's bytes, since the pixels of a long
    conversation would take gigabytes, and most are never needed again."""

    def __init__(self, source: "bytes | Image", name: str = "the picture") -> None:
        self._name = name
        self._source = source
        if isinstance(source, bytes):
            self.size, self.digest = _decoder.identify(source, name)
        else:
            with _decoder.decoding(name):
                self._source = _upright_rgb(_within_limit(source, name).copy())
                self.size = self._source.size
                self.digest = _digest_of(self._source)

    @staticmethod
    def of(given: object, name: str = "the picture") -> "Picture":
        """Takes a path, a file's bytes or a Pillow image."""
        if isinstance(given, Picture):
            return given
        if isinstance(given, bytes | bytearray | memoryview):
            return Picture(bytes(given), name)
        if isinstance(given, str | os.PathLike):
            path = os.path.expanduser(given)  # noqa: PTH111 (pathlib raises on an unknown ~user)
            if re.match("https?://", path):
                raise JModelsError(f"jmodels fetches no URL; download {path} first")
            with reading(path), Path(path).open("rb") as file:
                return Picture.read(file, path)
        from PIL.Image import Image

        if not isinstance(given, Image):
            raise JModelsError(
                f"{name} must be a path, bytes or a Pillow image, not {type(given).__name__}"
            )
        return Picture(given, name)

    @staticmethod
    def read(file: IO[bytes], name: str) -> "Picture":
        data = bytearray(file.read(16))
        while format_of(bytes(data[:16])) and (block := file.read(1 << 20)):
            data += block
            if len(data) > MAX_FILE_BYTES:
                raise JModelsError(f"{name} is over the limit of {MAX_FILE_BYTES} bytes")
        return Picture(bytes(data), name)

    @staticmethod
    def of_base64(text: str, name: str = "the picture") -> "Picture":
        """Takes a data URL, or its data alone."""
        start = _DATA_URL.match(text)
        try:
            data = base64.b64decode(text[start.end() if start else 0 :] + "==")
        except ValueError:
            raise JModelsError(f"{name} is not valid base64") from None
        return Picture(data, name)

    @staticmethod
    def of_url(url: object, name: str = "the picture") -> "Picture":
        if not isinstance(url, str) or not _DATA_URL.match(url):
            raise JModelsError(
                f"{name} must be a data URL in base64, since jmodels fetches no URL and reads no "
                "path for a message"
            )
        return Picture.of_base64(url, name)

    def url(self) -> str:
        """Returns a data URL. The picture must be one from a file."""
        assert isinstance(self._source, bytes)
        kind = str(format_of(self._source)).lower()
        return f"data:image/{kind};base64,{base64.b64encode(self._source).decode()}"

    def pixels(self) -> "Image":
        if not isinstance(self._source, bytes):
            return self._source
        with _decoder.decoding(self._name):
            return _decoded(self._source, self._name)


class _Decoder:
    """Decodes one picture at a time, which bounds the memory. Clients send a conversation's
    pictures again with each turn, so it remembers what each file held."""

    def __init__(self) -> None:
        self._known: dict[bytes, tuple[Size, bytes]] = {}
        self.after_fork()
        forks.register(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def identify(self, data: bytes, name: str) -> tuple[Size, bytes]:
        key = hashlib.sha256(data).digest()
        if known := self._known.get(key):
            return known
        with self.decoding(name):
            image = _decoded(data, name)
            known = self._known[key] = image.size, _digest_of(image)
            if len(self._known) > REMEMBERED_FILES:
                del self._known[next(iter(self._known))]
        return known

    @contextmanager
    def decoding(self, name: str) -> Iterator[None]:
        from PIL.Image import DecompressionBombError

        try:
            with self._lock, warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="PIL")
                yield
        except JModelsError:
            raise
        except DecompressionBombError:
            raise JModelsError(f"{name} is over the limit of {MAX_PIXELS:,} pixels") from None
        except MemoryError:
            raise OutOfMemoryError(f"there is no memory to decode {name}") from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            reason = re.sub(r" <_io\..*", "", first_line(error))
            raise JModelsError(f"{name} is damaged: {reason}") from None


_decoder = _Decoder()


def _decoded(data: bytes, name: str) -> "Image":
    """Of an animation, it takes the first frame."""
    from PIL import Image

    if not (kind := format_of(data)):
        raise JModelsError(f"{name} is not a PNG, JPEG, WebP or GIF picture")
    return _upright_rgb(_within_limit(Image.open(io.BytesIO(data), formats=[kind]), name))


def _within_limit(image: "Image", name: str) -> "Image":
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS:
        raise JModelsError(
            f"{name} has {width} by {height} pixels, and the limit is 1 to {MAX_PIXELS:,} in all"
        )
    return image


def _upright_rgb(image: "Image") -> "Image":
    """It may change the image that it is given."""
    from PIL import Image, ImageOps

    image.load()
    with suppress(Exception):  # Viewers show a photo whose EXIF is damaged, so we do too.
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        image = _eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _eight_bits(image: "Image") -> "Image":
    """Pillow would clip 16-bit grey at 255, which leaves nearly all of it white."""
    import numpy as np
    from PIL import Image

    levels = np.asarray(image)
    grey = (levels.clip(0, 0xFFFF) >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _digest_of(image: "Image") -> bytes:
    width, height = image.size
    digest = hashlib.sha256(f"{width} {height}".encode())
    step = HASHED_PIXELS // width + 1
    for top in range(0, height, step):
        digest.update(image.crop((0, top, width, min(top + step, height))).tobytes())
    return digest.digest()
