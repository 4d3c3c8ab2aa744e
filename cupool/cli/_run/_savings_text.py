"""What `--savings` says, and what a job under MPI could save."""

from typing import TYPE_CHECKING

from cupool._util.sizes import format_bytes
from cupool.cli._run._outcome import Outcome

if TYPE_CHECKING:
    from cupool.cli._run._savings import Savings

_NOTICEABLE = 0.01
"""The search itself is only about this exact."""
_WHEN_VMM_IS_SAFE = (
    "vmm is safe under MPI when every message is a host array, or is made in `with cupool.ipc_memory():`."
)


def size(count: int) -> str:
    """With three significant digits, such as 12.5 GiB and 7.5 GiB."""
    number, unit = format_bytes(count).split()
    return f"{float(number):.{max(3, len(number) - 3)}g} {unit}"


def sentences(savings: "Savings", outcome: Outcome, has_run_out: bool) -> list[str]:
    """The first gives the figures."""
    users = [usage for usage in outcome.processes if usage.allocations]
    if len(users) > 1:
        subject = f"The job's largest {'process' if users[0].rank is None else 'rank'}"
    else:
        subject = "This job" if users[0].rank is None else f"Rank {users[0].rank}"
    theirs, ours = size(savings.cupy), size(savings.cupool)
    article = "an" if theirs.startswith(("8", "11 ", "11.", "18 ", "18.")) else "a"
    found = [f"{subject} needs {article} {theirs} GPU with CuPy's pool, and {ours} with cupool."]

    if savings.cupool > savings.cupy * (1 + _NOTICEABLE):
        found.append("cupool saves nothing here: it needs more than CuPy's pool.")
    elif savings.cupool > savings.cupy * (1 - _NOTICEABLE):
        found.append("cupool saves nothing here.")
    if savings.with_vmm is not None:
        gain = "" if savings.with_vmm < savings.cupool * (1 - _NOTICEABLE) else ", which is no better"
        found += _on_mpi(f"With --backend vmm it would need {size(savings.with_vmm)}{gain}.")
    if has_run_out:
        found.append("The job ran out of memory, so these figures cover only the part that ran.")
    elif outcome.first("early") or not all(usage.finished for usage in outcome.processes):
        found.append("The job did not reach its end, so these figures cover only the part that ran.")
    if site := outcome.first("unknown_size"):
        found.append(f"A size at {site} depends on computed values, so both figures may be too low.")
    if any(len(usage.devices) > 1 for usage in users):
        found.append("The figures are for the fullest of its GPUs.")
    if any(usage.backend == "managed" for usage in users):
        found.append("Managed memory also runs on a smaller GPU, by moving to the host.")
    if any(usage.other_allocator or usage.other_bytes for usage in outcome.processes):
        found.append("Memory from other allocators is not counted.")
    found.append("The figures come from a replay on the simulator, and leave out the CUDA context.")
    return found


def on_mpi(outcome: Outcome) -> list[str]:
    """For a summary with no replay behind it. Where each rank has a summary of its own, only rank 0 says this."""
    users = [usage for usage in outcome.processes if usage.allocations and outcome.pools[usage.pid].is_for_mpi]
    if not users or all(usage.rank for usage in users):
        return []
    idle = max(usage.peak_held_bytes - usage.peak_live_bytes for usage in users)
    gain = f"With --backend vmm a process would hold up to {size(idle)} less."
    return _on_mpi(f"{gain} Add --savings to see how large a GPU it would then need.")


def _on_mpi(gain: str) -> list[str]:
    return ["Because of MPI or UCX, cupool used its malloc backend, which saves little.", gain, _WHEN_VMM_IS_SAFE]
