"""Text that is not UTF-8: whether it can be read as Windows-1252."""

import gzip
import logging
import zlib
from contextlib import suppress
from typing import IO

from mapl_flow.core.errors import InputError

logger = logging.getLogger(__name__)

DAMAGED_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)

_CHUNK = 1 << 20
_SAMPLE = 1 << 14
_SHOWN = 8
# On a line or two, chardet's favourite is chance: it takes "José Peña" for Greek, by less than this.
_CLEAR_LEAD = 0.1


def lines_outside_utf8(binary: IO[bytes]) -> bytes:
    """The first lines that are not ASCII. A file with any character of UTF-8 is in UTF-8, and gives none."""
    sample = b""
    # Damage is reported where the reading of lines meets it, so that an import keeps what comes before.
    with suppress(*DAMAGED_GZIP):
        while chunk := binary.read(_CHUNK) + binary.readline(_CHUNK):
            if chunk.isascii():
                continue
            if not chunk.decode(errors="ignore").isascii():
                return b""
            if len(sample) < _SAMPLE:
                sample += b"".join(line for line in chunk.splitlines(keepends=True) if not line.isascii())
    return sample


def check_windows_1252(name: str, sample: bytes) -> None:
    """Nearly any bytes decode as Windows-1252, so a text in another code page is refused here."""
    import chardet

    guesses = chardet.detect_all(
        sample, ignore_threshold=True, prefer_superset=True, encoding_era=chardet.EncodingEra.MODERN_WEB
    )
    own = next((guess["confidence"] for guess in guesses if guess["encoding"] == "Windows-1252"), 0)
    text, other = sample.decode("cp1252", "replace"), guesses[0]["encoding"]
    if other and guesses[0]["confidence"] > own + _CLEAR_LEAD and sample.decode(other, "replace") != text:
        raise InputError(f"{name} is not UTF-8, and looks like {other}. Save the file as UTF-8.")
    # Only these characters are shown, as a whole word could be a password.
    shown = " ".join(list(dict.fromkeys(one for one in text if not one.isascii()))[:_SHOWN])
    logger.warning(
        "%s is not UTF-8, and is read as Windows-1252. If its text does not have %s, save it as UTF-8.",
        name,
        shown,
    )
