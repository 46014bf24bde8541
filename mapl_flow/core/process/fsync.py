"""Getting files onto the disk, so that they outlast a crash of the machine and not only of the process."""

import errno
import os
from pathlib import Path


def sync(path: Path) -> None:
    """A file's content, or a folder's list of names."""
    if os.name == "nt" and path.is_dir():
        return
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    except PermissionError:
        # Such as a folder above ours that may be passed through and not listed.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        if path.exists():
            sync(path)


def replace_durably(partial: Path, path: Path) -> None:
    """`path` is its old self or the whole of `partial`, whenever the machine stops."""
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def write_durably(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        replace_durably(partial, path)
    finally:
        partial.unlink(missing_ok=True)
