"""Which of a parallel job's processes this is."""

import os
from typing import NamedTuple

# The variables in which launchers give a process its rank, and the number of ranks.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Rank(NamedTuple):
    number: int
    total: int


def own_rank() -> Rank | None:
    """None unless there are several."""
    for rank_variable, count_variable in _LAUNCHERS:
        rank, count = os.environ.get(rank_variable, ""), os.environ.get(count_variable, "")
        if rank.isdecimal() and count.isdecimal() and int(count) > 1:
            return Rank(int(rank), int(count))
    return None
