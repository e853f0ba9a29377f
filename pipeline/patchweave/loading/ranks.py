"""Which of several training processes this one is."""

import os
import sys

from patchweave.errors import UsageError


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and world size: as given, or else from `torch.distributed`, or else from RANK and WORLD_SIZE."""
    distributed = sys.modules.get("torch.distributed")  # it cannot be running unless it has been imported
    is_running = distributed is not None and distributed.is_available() and distributed.is_initialized()
    if world_size is None:
        world_size = distributed.get_world_size() if distributed and is_running else _variable("WORLD_SIZE", "1")
    if rank is None and world_size == 1:
        rank = 0
    if rank is None:
        rank = distributed.get_rank() if distributed and is_running else _variable("RANK", "")
    if not 0 <= rank < world_size:
        raise UsageError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}")
    return rank, world_size


def _variable(name: str, default: str) -> int:
    value = os.environ.get(name) or default
    if not value.isdecimal():
        raise UsageError(f"{name} is {value or 'not set'}; set it to a number, or pass {name.lower()}= to the loader")
    return int(value)
