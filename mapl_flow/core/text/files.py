"""A user's file, unpacked and decoded as it is read, however their editor or spreadsheet saved it."""

import gzip
import io
import json
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from os import PathLike
from pathlib import Path
from typing import IO, Any, TextIO

from mapl_flow.core.errors import InputError
from mapl_flow.core.text import limits
from mapl_flow.core.text.encoding import DAMAGED_GZIP, check_windows_1252, lines_outside_utf8

logger = logging.getLogger(__name__)

# How the decoder passes on bytes that are no text.
UNDECODED = re.compile("[\udc80-\udcff]")

_CHUNK = 1 << 20
_PIECE = 1 << 16
_HEAD = 4096


class UserFile:
    """An open file. While it is read, `size_read` counts unpacked bytes and `share_read` goes from 0 to 1."""

    def __init__(self, name: str, raw: IO[bytes]) -> None:
        self.name, self.ending, self.raw = name, ending_of(name), raw
        self.size = raw.seek(0, io.SEEK_END)
        raw.seek(0)
        self.head = raw.read(_HEAD)
        raw.seek(0)
        self._unpacked: Any = _Gunzipped(self) if self.head.startswith(b"\x1f\x8b") else raw
        self._text: TextIO | None = None
        self._counted: tuple[int, float] | None = None
        self._warned: set[str] = set()

    @property
    def size_read(self) -> int:
        return self._counted[0] if self._counted else self._unpacked.tell()

    @property
    def share_read(self) -> float:
        return self._counted[1] if self._counted else self.raw.tell() / max(self.size, 1)

    def count(self, size_read: int, share_read: float) -> None:
        """For a reader that does not go from the first byte to the last."""
        self._counted = size_read, share_read

    def check_inflation(self, unpacked: int, packed: int, fix: str) -> None:
        if unpacked > max(limits.FREE_INFLATION, limits.MOST_INFLATION * packed):
            raise InputError(
                f"{self.name} unpacks to over {limits.MOST_INFLATION} times its size, "
                f"which is the limit. If you trust it, {fix}."
            )

    def warn(self, message: str) -> None:
        """Once, however often the file is read."""
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def text(self) -> TextIO:
        """From its start, with no byte-order mark, and with lines that end in "\\n"."""
        self._text = self._text or self._decoded()
        self._text.seek(0)
        return self._text

    def lines(self) -> Iterator[str]:
        """Each line with its ending. One that is too long, or is no text, raises InputError."""
        text, longest = self.text(), limits.LONGEST
        for number, line in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
            if len(line) > longest and not line.endswith("\n"):
                raise too_long(f"{self.name}, line {number}")
            if "\0" in line:
                raise InputError(
                    f"{self.name}, line {number} has a NUL character, as when part of a file is in UTF-16. "
                    "Remove it, or save the whole file as UTF-8."
                )
            if not line.isascii() and UNDECODED.search(line):
                raise InputError(
                    f"{self.name}, line {number} is neither UTF-8 nor Windows-1252 text. "
                    "Save the file as UTF-8."
                )
            # Files that were joined end to end have a byte-order mark at each seam.
            yield line.removeprefix("\ufeff")

    def _decoded(self) -> TextIO:
        binary = self._unpacked
        # Despite its module, this looks only at the byte-order mark and at where the zero bytes are.
        text = io.TextIOWrapper(binary, json.detect_encoding(binary.read(4)), "surrogateescape")
        text.seek(0)
        head = text.read(_HEAD)
        if re.search("[\0-\b]", head) and (UNDECODED.search(head) or head.count("\0") > len(head) / 10):
            raise InputError(f"{self.name} is not a text file. Save or export it as UTF-8 text.")
        text.seek(0)
        if text.encoding == "utf-8" and (sample := lines_outside_utf8(binary)):
            check_windows_1252(self.name, sample)
            return io.TextIOWrapper(text.detach(), "cp1252", "surrogateescape")
        return text


class _Gunzipped(gzip.GzipFile):
    def __init__(self, file: UserFile) -> None:
        super().__init__(fileobj=file.raw, mode="rb")
        self._file = file

    def read(self, size: int | None = -1) -> bytes:
        return self._checked(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._checked(super().read1(size))

    def _checked(self, data: bytes) -> bytes:
        self._file.check_inflation(self.tell(), self._file.raw.tell(), "unpack it with gunzip first")
        return data


@contextmanager
def opened(path: str | PathLike[str]) -> Iterator[UserFile]:
    """What goes wrong with the file's bytes, within the block too, becomes an InputError."""
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder. Name a file in it.")
    try:
        with ExitStack() as stack:
            raw: IO[bytes] = stack.enter_context(Path(path).open("rb"))
            if not Path(path).is_file():
                raw = _copied(path, raw, stack.enter_context(tempfile.TemporaryFile()))
            yield UserFile(str(path), raw)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except DAMAGED_GZIP:
        raise InputError(f"{path}: the gzip data is cut off or damaged. Copy or compress it again.") from None
    except UnicodeError:
        raise InputError(f"{path}: the text is cut off or damaged. Save the file as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its owner.") from None


def read_text(path: str | PathLike[str], longest: int | None = None) -> str:
    """A whole file of at most `longest` characters, as `UserFile.text` gives it."""
    longest = longest or limits.LONGEST
    with opened(path) as file:
        # In pieces, as one read would reserve the whole limit for a file of any size.
        pieces = iter(partial(file.text().read, _PIECE), "")
        if any(size > longest for size in accumulate(map(len, pieces))):
            raise InputError(f"{path} has over {longest:,} characters, which is the limit. Shorten it.")
        return "".join(file.lines())


def ending_of(name: str) -> str:
    """Such as ".csv" for "Tasks.CSV.gz"."""
    return Path(Path(name).name.lower().removesuffix(".gz")).suffix


def too_long(place: str, fix: str = "Shorten or remove it.") -> InputError:
    return InputError(f"{place} has over {limits.LONGEST:,} characters, which is the limit. {fix}")


def _copied(path: str | PathLike[str], pipe: IO[bytes], copy: IO[bytes]) -> IO[bytes]:
    """The readers go back to a file's start, which a pipe cannot."""
    while chunk := pipe.read(_CHUNK):
        if copy.tell() + len(chunk) > limits.LARGEST_HELD:
            raise InputError(
                f"{path} is a pipe with over {limits.LARGEST_HELD:,} bytes, which is the limit. "
                "Save it as a file."
            )
        copy.write(chunk)
    return copy
