"""Texts as vectors, for routers and gates."""

import re
import threading
import zlib
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.records import LOCAL

Vector = NDArray[np.float32]

SENTENCES = "local/sentence-transformers/all-MiniLM-L6-v2"
WORDS = "words"

_BUCKETS = 512
_REMEMBERED = 8192

_lock = threading.Lock()


class Encoder:
    """Its vectors have length 1, or are 0 for a text with nothing in it. They must not be changed."""

    def __init__(self, name: str, width: int, embed: Callable[[str], Vector]) -> None:
        self.name, self.width, self._embed = name, width, embed
        self._remembered = lru_cache(_REMEMBERED)(self._unit)

    def __call__(self, text: object) -> Vector:
        return self._remembered(str(text))

    def _unit(self, text: str) -> Vector:
        vector = self._embed(text)
        return vector / np.float32(np.linalg.norm(vector) or 1)


def encoder_for(name: str) -> Encoder:
    """The process's one encoder of this name: `words`, or `local/<hub id or folder>`."""
    with _lock:
        return _load(name)


@cache
def _load(name: str) -> Encoder:
    if name == WORDS:
        return Encoder(name, _BUCKETS, _hashed_words)
    if not name.startswith(LOCAL):
        raise InputError(f'There is no encoder "{name}". Give "{WORDS}", or a model such as {SENTENCES}.')
    require_extra("train", f'The encoder "{name}"')
    from mapl_flow.models.engine.weights.embedding import SentenceModel

    model = SentenceModel(name.removeprefix(LOCAL))
    return Encoder(name, model.width, model)


def _hashed_words(text: str) -> Vector:
    """Which words, marks and pairs of them occur. Saved routers and gates depend on this staying as it is."""
    words = re.findall(r"\w+|\S", text.casefold())
    vector = np.zeros(_BUCKETS, np.float32)
    for term in {*words, *map(" ".join, pairwise(words))}:
        sign, bucket = divmod(zlib.crc32(term.encode(errors="replace")) % (2 * _BUCKETS), _BUCKETS)
        vector[bucket] += 2 * sign - 1
    return vector
