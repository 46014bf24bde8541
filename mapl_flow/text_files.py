"""The text of a user's file, however their editor or spreadsheet saved it."""

import gzip
import json
import re
import zlib
from os import PathLike
from pathlib import Path

from mapl_flow.errors import InputError


def read_text(path: str | PathLike[str]) -> str:
    """Decode a file, gzipped or not. The result has no byte-order mark, and its lines end in "\\n"."""
    data = _read_bytes(path)
    # Despite its module, this looks only at the byte-order mark and at where the zero bytes are.
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if not encoding.startswith("utf-8") or re.search(rb"[\x00-\x08]", data):
            raise _not_text(path) from None
        if not is_windows_1252(data):
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{path}, line {line} is neither UTF-8 nor Windows-1252 text. Save the file as UTF-8."
            ) from None
        text = data.decode("cp1252")
    if "\0" in text:
        raise _not_text(path)
    # Files that were joined end to end have a byte-order mark at each seam.
    return re.sub(r"(?:\r*\n|\r)\ufeff?", "\n", text)


def _read_bytes(path: str | PathLike[str]) -> bytes:
    file = Path(path)
    try:
        if file.is_dir():
            raise InputError(f"{path} is a folder. Name a file in it.")
        data = file.read_bytes()
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is a damaged gzip file. Copy or compress it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its owner.") from None


def is_windows_1252(data: bytes) -> bool:
    # Nearly any bytes decode as Windows-1252, so look for signs that they would come out garbled:
    # UTF-8 elsewhere in the file, a byte that it leaves undefined, or a word in another alphabet.
    has_utf8 = not data.decode(errors="ignore").isascii()
    return not has_utf8 and not re.search(rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{4}", data)


def _not_text(path: str | PathLike[str]) -> InputError:
    return InputError(f"{path} is not a text file. Save or export it as UTF-8 text.")
