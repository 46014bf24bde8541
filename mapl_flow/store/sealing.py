"""Feedback that waits is encrypted with its run's id, which the store does not keep.

Only the run can tell whose feedback it is. So a deletion cannot find it, and must not drop everyone's.
"""

from hashlib import blake2b, shake_256

from mapl_flow.store.spool_entries import Spooled

# As much of an id as may be kept beside what it has sealed.
SHOWN = 8


def hidden_id(run: str) -> str:
    """What rows are found by. It does not unseal them."""
    return blake2b(run.encode(), digest_size=16, person=b"hidden id").hexdigest()


def seal(entry: Spooled, run: str) -> tuple[str, bytes]:
    """A nonce, which is the same for the same entry, and the sealed entry."""
    data = entry.encoded()
    nonce = blake2b(data, digest_size=16, key=run.encode()).hexdigest()
    return nonce, _masked(data, run, nonce)


def unseal(nonce: str, sealed: bytes, run: str) -> Spooled:
    return Spooled.decoded(_masked(sealed, run, nonce))


def _masked(data: bytes, run: str, nonce: str) -> bytes:
    stream = shake_256(f"{nonce}{run}".encode()).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
