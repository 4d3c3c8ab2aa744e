"""cupool on every worker of a Dask cluster, and each worker's peak at the client."""

import cupy
import numpy as np
from distributed import Client, LocalCluster

from cupool.integrations.dask import CupoolPlugin, gather_stats


def load(number):
    return cupy.asarray(np.full(2**20, number, dtype="float64"))


def total(chunk):
    return float(chunk.get().sum())


if __name__ == "__main__":
    # With several GPUs, use dask_cuda.LocalCUDACluster, which starts one worker on each.
    with LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None) as cluster, Client(cluster) as client:
        client.register_plugin(CupoolPlugin(limit="40%"))
        print("Total:", sum(client.gather(client.map(total, client.map(load, range(8))))))
        for worker, devices in gather_stats(client).items():
            for name, stats in devices.items():
                print(f"{worker} {name}: peak {stats.peak_held_bytes / 2**20:.0f} MiB")
