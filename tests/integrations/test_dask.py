"""A real cluster of worker processes on this machine, each with CuPy on the simulator."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import distributed
import numpy as np
import pytest
from support import ON_GPU

import cupool
from cupool.integrations import IntegrationError
from cupool.integrations.dask import CupoolPlugin, gather_stats, gather_traces
from cupool.trace._readers._read import read_trace

MIB = 2**20
SIMULATE = "import os" if ON_GPU else "import cupool.sim; cupool.sim.enable(capacity='1GiB')"
LOCAL = "127.0.0.1"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        host=LOCAL,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": f"{LOCAL}:0"},
        preload=[SIMULATE],
        local_directory=str(tmp_path_factory.mktemp("dask")),
    )
    with cluster, distributed.Client(cluster) as client:
        client.amm.stop()  # or it drops the copies that the tests count
        yield client


@pytest.fixture
def workers(client):
    client.register_plugin(CupoolPlugin(limit="256MiB"))
    return sorted(client.nthreads())


def on(client, worker, function, *arguments):
    return client.submit(function, *arguments, workers=[worker], pure=False)


def live_bytes(client):
    return {worker: sum(each.live_bytes for each in stats.values()) for worker, stats in gather_stats(client).items()}


def eventually(condition):
    while not condition():
        time.sleep(0.05)


def test_chunks_move_between_workers_and_land_in_the_pool(client, workers, cupy):
    host = np.random.default_rng(0).random((1024, 512))
    source = client.scatter(host, workers=workers[:1])
    for make in (lambda x: x, lambda x: x.T, lambda x: x[:0]):
        chunk = on(client, workers[0], lambda x, make=make: make(__import__("cupy").asarray(x)), source)
        seen = on(client, workers[1], lambda x: (type(x).__name__, x.get(order="A")), chunk).result()
        assert seen[0] == "ndarray" and np.array_equal(seen[1], make(host))
        if seen[1].size:
            eventually(lambda: live_bytes(client) == dict.fromkeys(workers, host.nbytes))
    del chunk
    eventually(lambda: live_bytes(client) == dict.fromkeys(workers, 0))


def test_an_out_of_memory_error_reaches_the_client_whole(client, workers, cupy):
    def overreach(catch):
        import cupy

        kept = cupy.empty(200 * MIB, "u1")
        try:
            return kept, cupy.empty(100 * MIB, "u1")
        except MemoryError as error:
            if catch:
                return str(error)
            raise

    there = on(client, workers[0], overreach, True).result()
    eventually(lambda: live_bytes(client)[workers[0]] == 0)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError) as caught:
        on(client, workers[0], overreach, False).result()
    here = str(caught.value).splitlines()
    assert "Most likely to help" in here[-1] and len(here) == len(there.splitlines())
    assert (here[0], here[-1]) == (there.splitlines()[0], there.splitlines()[-1])
    assert "`client.register_plugin(CupoolPlugin(limit=" in here[-1]


def test_traces_are_gathered(client, workers, tmp_path):
    with pytest.raises(IntegrationError, match=r"not recording: register CupoolPlugin\(trace=True\)"):
        gather_traces(client, tmp_path)
    client.register_plugin(CupoolPlugin(trace=True))
    found = []
    for sizes in ([3 * MIB, 5 * MIB], [MIB, 2 * MIB]):
        for worker, size in zip(workers, sizes, strict=True):
            on(client, worker, lambda size: __import__("cupy").empty(size, "u1").size, size).result()
        found.append((gather_traces(client, tmp_path), sizes))
    for paths, sizes in found:
        traces = [read_trace(paths[worker]) for worker in workers]
        assert [trace.size[trace.is_allocation][-1] for trace in traces] == sizes
        assert not any(trace.warnings for trace in traces)
    assert len(list(tmp_path.iterdir())) == 4


def test_a_killed_worker_comes_back_with_the_pool(client, workers):
    os.kill(client.run(os.getpid)[workers[0]], 9)
    eventually(lambda: len(set(client.nthreads()) - set(workers)) == 1)
    (reborn,) = set(client.nthreads()) - set(workers)

    def describe():
        import cupy

        return cupy.zeros(8).get().sum(), type(pool := cupy.get_default_memory_pool()), pool.get_limit()

    assert on(client, reborn, describe).result() == (0, cupool.MemoryPool, 256 * MIB)
    assert gather_stats(client)[reborn]["gpu0"].peak_live_bytes > 0


def test_the_preload_takes_options_and_unregistering_uninstalls(client, workers, tmp_path):
    client.unregister_worker_plugin("cupool")
    with pytest.raises(IntegrationError, match="not installed on tcp://"):
        gather_stats(client)

    options = f"--no-nanny --nthreads 1 --host {LOCAL} --no-dashboard --dashboard-address {LOCAL}:0".split()
    preloads = ["--preload", SIMULATE, "--preload", "cupool.integrations.dask"]
    ours = ["--cupool-backend", "malloc", "--cupool-libraries", "cupy,numba", "--create-cuda-context"]  # Dask-CUDA's
    ours += ["--cupool-move-budget", "0.5", "--cupool-compact", "never", "--cupool-overflow", "0"]
    configured = {"BACKEND": "vmm", "LIMIT": "32MiB", "CACHE_LIMIT": "0", "TRACE": "True"}
    environment = os.environ | {f"DASK_CUPOOL__{name}": value for name, value in configured.items()}
    command = [sys.executable, "-m", "dask", "worker", client.scheduler.address, *options, *preloads, *ours]
    with subprocess.Popen([*command, "--local-directory", tmp_path], env=environment) as process:
        try:
            eventually(lambda: process.poll() is not None or len(client.nthreads()) == 3)
            (added,) = set(client.nthreads()) - set(workers)

            def describe():
                import cupy
                from numba import cuda

                array, pool = cuda.device_array(MIB, "u1"), cupy.get_default_memory_pool()
                return pool.backend, pool.get_limit(), pool.used_bytes() / array.nbytes, pool._options.move_budget

            assert on(client, added, describe).result() == ("malloc", 32 * MIB, 1, 0.5)
            assert len(list(tmp_path.rglob("*.csv.gz"))) == 1
        finally:
            process.terminate()


@pytest.mark.parametrize(
    ("address", "given", "variable", "backend"),
    [
        ("tcp://a:1", "auto", "", "vmm"),
        ("ucx://a:1", "auto", "", "malloc"),
        ("ucxx://a:1", "auto", "", "malloc"),
        ("ucx://a:1", "vmm", "", "vmm"),
        ("ucx://a:1", "auto", "managed", "managed"),
    ],
)
def test_over_ucx_the_default_is_malloc(sim, cupy, monkeypatch, address, given, variable, backend):
    """UCX needs a GPU, so the plugin is shown only such a worker's address. Nothing connects to it."""
    monkeypatch.setenv("CUPOOL_BACKEND", variable)
    plugin, worker = CupoolPlugin(given), SimpleNamespace(address=address)
    plugin.setup(worker)
    try:
        cupy.empty(8)
        assert cupy.get_default_memory_pool().backend == backend
    finally:
        plugin.teardown(worker)


@pytest.mark.filterwarnings("ignore:.*overflow to host memory")
def test_a_worker_overflows_to_the_host(sim, cupy):
    plugin = CupoolPlugin(limit="64MiB", overflow="64MiB", compact="never", move_budget=0.1)
    worker = SimpleNamespace(address="ucx://a:1")
    plugin.setup(worker)
    try:
        arrays, pool = [cupy.empty(48 * MIB, "u1") for _ in range(2)], cupy.get_default_memory_pool()
        assert pool.stats().live_bytes == len(arrays) * 48 * MIB and pool.stats().host_bytes >= 32 * MIB
        assert (pool._options.compact, pool._options.move_budget) == ("never", 0.1)
    finally:
        plugin.teardown(worker)


def test_a_mistake_is_reported_at_the_client():
    with pytest.raises(ValueError, match="limit must be"):
        CupoolPlugin(limit="plenty")
    with pytest.raises(ValueError, match="libraries must list"):
        CupoolPlugin(libraries=["jax"])
