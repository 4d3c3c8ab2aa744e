"""cupool on the workers of a Dask cluster, as a plugin or a preload, and their statistics and traces at the client."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

import cupool
from cupool._alloc.installation import installation
from cupool._alloc.options import BACKENDS, COMPACT_MODES, DEFAULT_MOVE_BUDGET, DEFAULT_SLACK, Size, device_options
from cupool._cupy import binding
from cupool.integrations import IntegrationError
from cupool.integrations._install import library_missing, library_names

try:
    import dask
    import distributed
except ImportError as error:
    raise library_missing("dask", error) from error

__all__ = ["CupoolPlugin", "dask_setup", "gather_stats", "gather_traces"]

_tracers: dict[str, "_Tracer | None"] = {}  # an entry for each worker that is set up; several can share a process


class CupoolPlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """Installs cupool on every present and future worker: `client.register_plugin(CupoolPlugin(limit="80%"))`.

    The options are those of `cupool.install`, except that over UCX "auto" means the malloc backend, unless
    `overflow` is set. With `trace`, each worker records for `gather_traces`.
    """

    name = "cupool"

    def __init__(
        self,
        backend: str = "auto",
        limit: Size | None = None,
        cache_limit: Size | None = None,
        slack: float = DEFAULT_SLACK,
        *,
        libraries: Iterable[str] = ("cupy",),
        trace: bool = False,
        move_budget: float = DEFAULT_MOVE_BUDGET,
        compact: str | None = None,
        overflow: Size | None = None,
    ) -> None:
        self._backend = backend
        self._options: dict[str, Any] = {
            "limit": limit,
            "cache_limit": cache_limit,
            "slack": slack,
            "move_budget": move_budget,
            "compact": compact,
            "overflow": overflow,
        }
        device_options(backend, **self._options)  # a mistake is reported here, not by each worker
        self._libraries = library_names(libraries)
        self._trace = trace

    def setup(self, worker: Any) -> None:
        """Dask calls this on each worker."""
        options = device_options(self._backend, **self._options)  # the worker's environment has its say
        backend = options.backend
        if backend == "auto" and worker.address.startswith("ucx") and not options.overflow:
            backend = "malloc"
        cupool.install(backend, libraries=self._libraries, **self._options)
        if "cupy" in self._libraries:
            _receive_into_cupy()
        _tracers[worker.address] = _Tracer(worker.local_directory) if self._trace else None

    def teardown(self, worker: Any) -> None:
        """Dask calls this when the worker closes, or the plugin is replaced or unregistered."""
        tracer = _tracers.pop(worker.address, None)
        if tracer:
            tracer.close()
        if not _tracers:
            cupool.uninstall()


class _Tracer:
    """Records to a folder of its own, in parts."""

    def __init__(self, parent: str) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="cupool-", dir=parent))
        self._parts = 0
        self._start()

    def _start(self) -> None:
        self._parts += 1
        path, recording = self._folder / f"{self._parts}.csv.gz", contextlib.ExitStack()
        recording.enter_context(cupool.record(path))
        self._path, self._recording = path, recording

    def take(self) -> bytes:
        """The next part begins before this one ends, so that no event is in neither."""
        path, recording = self._path, self._recording
        self._start()
        recording.close()
        content = path.read_bytes()
        path.unlink()
        return content

    def close(self) -> None:
        self._recording.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _receive_into_cupy() -> None:
    """Dask copies an incoming CuPy chunk to the device with RMM or Numba, which would put it outside the pool."""
    try:
        from distributed.protocol.cupy import cuda_deserialize_cupy_ndarray
    except ImportError:
        return  # with neither of them, Dask pickles the chunk, and CuPy allocates it
    import numpy

    cupy = binding.module()

    def receive(header: dict[str, Any], frames: list[Any]) -> Any:
        (frame,) = frames
        on_device = cupy.asarray(numpy.frombuffer(frame, "u1"))
        cupy.cuda.get_current_stream().synchronize()  # the task runs in another thread, perhaps on another stream
        return cuda_deserialize_cupy_ndarray(header, [on_device])

    distributed.protocol.dask_deserialize.register(cupy.ndarray, receive)


@click.command()
@click.option("--cupool-backend", "backend", type=click.Choice(BACKENDS))
@click.option("--cupool-limit", "limit")
@click.option("--cupool-cache-limit", "cache_limit")
@click.option("--cupool-slack", "slack", type=float)
@click.option("--cupool-move-budget", "move_budget", type=float)
@click.option("--cupool-compact", "compact", type=click.Choice(COMPACT_MODES))
@click.option("--cupool-overflow", "overflow")
@click.option("--cupool-libraries", "libraries")
@click.option("--cupool-trace", "trace", flag_value=True, default=None)
@click.option("--create-cuda-context", is_flag=True, expose_value=False)  # Dask-CUDA gives it to every preload
async def dask_setup(worker: Any, /, **given: Any) -> None:
    """What `dask worker --preload cupool.integrations.dask` runs. Dask's configuration has the defaults."""
    if not isinstance(worker, distributed.Worker):
        raise IntegrationError(f"{__name__} is a preload for workers, not for a {type(worker).__name__}")
    options = {name.replace("-", "_"): value for name, value in dask.config.get("cupool", {}).items()}
    options |= {name: value for name, value in given.items() if value is not None}
    await worker.plugin_add(CupoolPlugin(**options), catch_errors=False)


def gather_stats(client: Any) -> dict[str, dict[str, cupool.Stats]]:
    """Each worker's statistics, by its address and then by the name of each device that it has used."""
    return _ask_workers(client, _stats)


def gather_traces(client: Any, folder: str | os.PathLike[str]) -> dict[str, Path]:
    """Copy what each worker has recorded since the last call into `folder`, and return the files by worker address.

    Each trace begins with the blocks that were live at its start. No file is overwritten.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    _ask_workers(client, _trace, take=False)  # so that no worker gives up its trace to a call that fails
    traces = _ask_workers(client, _trace, take=True)
    return {address: _save(Path(folder), address, content) for address, content in traces.items()}


def _save(folder: Path, address: str, content: bytes) -> Path:
    stem, number = re.sub(r"[^\w.]+", "-", address), 1
    while True:
        path = folder / f"{stem}.{number}.csv.gz"
        with contextlib.suppress(FileExistsError), path.open("xb") as file:
            file.write(content)
            return path
        number += 1


def _ask_workers(client: Any, question: Callable[..., Any], **details: object) -> dict[str, Any]:
    if client.asynchronous:
        raise TypeError("gathering needs a blocking client, not one made with asynchronous=True")
    return dict(client.run(question, **details))


# These two run on the workers.


def _stats(dask_worker: Any) -> dict[str, cupool.Stats]:
    pool = installation.pool
    if pool is None:
        raise IntegrationError(f"cupool is not installed on {dask_worker.address}: register CupoolPlugin() first")
    return {device.name: device.stats() for device in map(pool.device, pool._handles())}


def _trace(dask_worker: Any, take: bool) -> bytes:
    tracer = _tracers.get(dask_worker.address)
    if not tracer:
        raise IntegrationError(f"{dask_worker.address} is not recording: register CupoolPlugin(trace=True) first")
    return tracer.take() if take else b""
