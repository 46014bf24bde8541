"""This process's place among those that `accelerate launch` or `torchrun` has started."""

import os

VARIABLES = ("WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT")


def is_launched() -> bool:
    """A scheduler may set WORLD_SIZE by itself, so the address that a launcher gives is needed too."""
    return all(os.environ.get(name) for name in VARIABLES)


def process_count() -> int:
    return int(os.environ["WORLD_SIZE"]) if is_launched() else 1


def process_index() -> int:
    return int(os.environ["RANK"]) if process_count() > 1 else 0
