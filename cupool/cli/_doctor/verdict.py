"""From the outcomes of the checks to what the user should do."""

from dataclasses import dataclass
from typing import Literal

from cupool.cli._doctor.outcome import Feature, Status
from cupool.cli._doctor.supervise import Results

_ADVICE = {
    Feature.MANAGED: "Do not use the managed backend.",
    Feature.GRAPHS: "Do not capture CUDA graphs while cupool is installed.",
    Feature.COMPACTION: 'Do not use compact="always", compact() or offload().',
    Feature.HOST: 'Do not use overflow, offload(), compact="always" or compact(), which can put arrays on the host.',
    Feature.SEVERAL_GPUS: "Give each process one GPU, with CUDA_VISIBLE_DEVICES.",
    Feature.CALLBACKS: "Do not free arrays inside a stream callback.",
    Feature.CONTEXTS: "Do not allocate in a context of your own, such as one from cuCtxCreate or PyCUDA.",
    Feature.RESET: "Do not reset the GPU, as numba.cuda.close() does, while cupool is installed.",
}
_BACKEND_FEATURES = {"vmm": Feature.VMM, "malloc": Feature.MALLOC}


@dataclass(frozen=True)
class Verdict:
    result: Literal["passed", "failed", "incomplete"]
    backend: str | None
    """The backend to use. None if none is safe, or if too little was checked to say."""
    advice: list[str]


def judge(results: Results, usual_backend: str | None) -> Verdict:
    """`usual_backend` is the one that a program gets here if it asks for none."""
    failed = _features(results, Status.FAILED)
    open_questions = _features(results, Status.UNFINISHED)
    incomplete = bool(results.problem or open_questions)
    backend, reason = _choose_backend(results, usual_backend)
    advice = [reason, *(text for feature, text in _ADVICE.items() if feature in failed)]
    if failed:
        advice.append("Please paste this whole report into a bug report.")
    return Verdict("failed" if failed else "incomplete" if incomplete else "passed", backend, advice)


def _features(results: Results, status: Status) -> set[Feature]:
    return {outcome.feature for outcome in results.outcomes if outcome.status == status}


def _choose_backend(results: Results, usual: str | None) -> tuple[str | None, str]:
    failed = _features(results, Status.FAILED)
    passed = _features(results, Status.PASSED)
    # Where malloc is the usual backend, there is a reason that the checks do not see, such as MPI.
    candidates = ["malloc", "vmm"] if usual == "malloc" else ["vmm", "malloc"]
    sound = [backend for backend in candidates if _BACKEND_FEATURES[backend] not in failed]
    if Feature.EVERYTHING in failed or not sound:
        return None, "No backend is safe on this machine. Keep CuPy's own pool."
    tested = [backend for backend in sound if _BACKEND_FEATURES[backend] in passed]
    if not tested:
        return None, "Too little was checked to recommend a backend."
    backend = tested[0]
    if backend == usual:
        advice = f"Use the {backend} backend. cupool chooses it here by itself."
    else:
        advice = f"Use the {backend} backend: set CUPOOL_BACKEND={backend}."
    if _features(results, Status.UNFINISHED) & {Feature.EVERYTHING, _BACKEND_FEATURES[backend]}:
        advice += " Some of its checks did not finish."
    return backend, advice
