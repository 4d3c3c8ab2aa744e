"""The stock CuPy wheel on the simulator."""

import ctypes
import gc

import numpy as np
import pytest

MiB = 2**20


def test_arrays_keep_their_data(sim, cupy):
    host = np.arange(24.0).reshape(4, 6)
    array = cupy.asarray(host)
    assert np.array_equal(array.get(), host)
    array[1:3].data.memset_async(0, 2 * 6 * 8)
    host[1:3] = 0
    assert np.array_equal(cupy.asnumpy(array), host)


def test_kernels_launch(sim, cupy):
    x = cupy.ones((64, 64), dtype=cupy.float32)
    results = [x + x, x.sum(), x.max(axis=0), x.cumsum(), cupy.where(x > 0, x, 0), x.T.copy(), x[[1, 2]], x.std()]
    assert [result.shape for result in results] == [(64, 64), (), (64,), (4096,), (64, 64), (64, 64), (2, 64), ()]
    before = sim.calls()["cuLaunchKernel"]
    cupy.RawKernel('extern "C" __global__ void f(float *x) {}', "f")((1,), (32,), (x,))
    cupy.RawModule(code="template <int> __global__ void f() {}", name_expressions=["f<1>"]).get_function("f<1>")(
        (1,), (1,), ()
    )
    assert sim.calls()["cuLaunchKernel"] == before + 2


def test_two_dimensional_copies(sim, cupy):
    runtime = cupy.cuda.runtime
    host = np.arange(32, dtype=np.uint8).reshape(4, 8)
    source, target = cupy.asarray(host), cupy.zeros((4, 3), dtype=np.uint8)
    runtime.memcpy2DAsync(target.data.ptr, 3, source.data.ptr + 2, 8, 3, 4, runtime.memcpyDeviceToDevice, 0)
    assert np.array_equal(target.get(), host[:, 2:5])
    back = np.zeros((4, 8), np.uint8)
    runtime.memcpy2D(back.ctypes.data, 8, target.data.ptr, 3, 3, 4, runtime.memcpyDeviceToHost)
    assert np.array_equal(back[:, :3], host[:, 2:5])
    assert not back[:, 3:].any()


@pytest.mark.parametrize("peers", [True, False])
def test_copies_between_devices(sim, cupy, peers):
    sim.configure(peers=peers)
    first = cupy.asarray([1, 2, 3])
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Device(1):
        second, third = cupy.empty_like(first), cupy.empty_like(first)
        second.data.copy_from_device(first.data, first.nbytes)
        cupy.cuda.runtime.memcpyPeer(third.data.ptr, 1, first.data.ptr, 0, first.nbytes)
        assert second.tolist() == third.tolist() == [1, 2, 3]
        assert sim.held_bytes(1) == 2 * MiB


def test_pointer_attributes(sim, cupy):
    runtime = cupy.cuda.runtime
    with cupy.cuda.Device(2):
        device, managed = cupy.cuda.alloc(100), cupy.cuda.malloc_managed(100)
    pinned, pageable = cupy.cuda.alloc_pinned_memory(100), np.zeros(1)
    found = [runtime.pointerGetAttributes(p) for p in (device.ptr + 5, managed.ptr, pinned.ptr, pageable.ctypes.data)]
    assert [attributes.type for attributes in found] == [2, 3, 1, 0]
    assert (found[0].device, found[0].devicePointer, found[0].hostPointer) == (2, device.ptr + 5, 0)


def test_device_properties(sim, cupy):
    sim.configure(capacity="3GiB")
    properties = cupy.cuda.runtime.getDeviceProperties(1)
    attributes = cupy.cuda.Device(1).attributes
    assert b"simulated" in properties["name"]
    assert properties["totalGlobalMem"] == cupy.cuda.Device(1).mem_info[1] == 3 * 2**30
    assert properties["multiProcessorCount"] == attributes["MultiProcessorCount"] == 132
    assert f"{properties['major']}{properties['minor']}" == cupy.cuda.Device(1).compute_capability == "90"
    assert cupy.cuda.Device.from_pci_bus_id(cupy.cuda.Device(3).pci_bus_id).id == 3


def test_managed_memory(sim, cupy):
    pointer = cupy.cuda.malloc_managed(4096)
    pointer.memset_async(7, 4096)
    assert ctypes.string_at(pointer.ptr, 2) == b"\0\0"
    cupy.cuda.Device().synchronize()
    assert ctypes.string_at(pointer.ptr, 2) == b"\7\7"


def test_hints_about_managed_memory(sim, cupy):
    if cupy.__version__.startswith("13.") and cupy.cuda.runtime.runtimeGetVersion() >= 13000:
        pytest.skip("in CuPy 13 for CUDA 13, these calls fail before they reach the runtime")
    memory = cupy.cuda.malloc_managed(4096).mem
    memory.advise(1, cupy.cuda.Device())
    memory.prefetch(cupy.cuda.Stream.null)
    assert (sim.calls()["cuMemAdvise"], sim.calls()["cuMemPrefetchAsync"]) == (1, 1)


def test_a_copy_to_pinned_memory_lands_when_its_event_does(sim, cupy):
    import cupyx

    out, stream = cupyx.zeros_pinned(3, np.int64), cupy.cuda.Stream()
    array = cupy.asarray([4, 5, 6])
    array.get(stream, out=out, blocking=False)
    start, end = stream.record(), stream.record()
    assert (end.done, stream.done, out.tolist()) == (False, False, [0, 0, 0])
    end.synchronize()
    assert (end.done, stream.done, out.tolist()) == (True, True, [4, 5, 6])
    assert cupy.cuda.get_elapsed_time(start, end) >= 0


def test_graphs_replay(sim, cupy):
    source, target, stream = cupy.asarray([1, 2]), cupy.zeros(2, int), cupy.cuda.Stream()
    graphs = sim.live_objects()["graphs"]
    with stream:
        stream.begin_capture()
        assert stream.is_capturing()
        target.data.copy_from_device_async(source.data, source.nbytes)
        source += 1
        graph = stream.end_capture()
    assert target.tolist() == [0, 0]
    source.set(np.array([8, 9]))
    graph.upload(stream)
    graph.launch(stream)
    assert target.tolist() == [8, 9]
    del graph
    assert sim.live_objects()["graphs"] == graphs


def test_host_callbacks_run_in_order(sim, cupy):
    stream, seen = cupy.cuda.Stream(), []
    stream.launch_host_func(seen.append, "first")
    stream.add_callback(lambda _stream, status, argument: seen.append((status, argument)), "second")
    assert seen == []
    stream.synchronize()
    assert seen == ["first", (0, "second")]


def test_dlpack(sim, cupy):
    array = cupy.asarray([1.5, 2.5])
    shared = cupy.from_dlpack(array)
    assert (shared.data.ptr, shared.tolist()) == (array.data.ptr, [1.5, 2.5])


def test_running_out_of_memory(sim, cupy):
    sim.configure(capacity="64MiB")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(65 * MiB, np.uint8)


def test_cupys_own_pool_races_when_a_stream_handle_is_reused(sim, cupy):
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        block = pool.malloc(16)
        block.memset_async(1, 16)
        address, done = block.ptr, stream.record()
    del block, stream
    gc.collect()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        array = cupy.ndarray(16, np.uint8, pool.malloc(16))
        assert array.data.ptr == address
        array.data.memset_async(2, 16)
        stream.synchronize()
        done.synchronize()
        assert array.tolist() == [1] * 16
