"""PyTorch's CUDA build on a GPU. Its allocator is chosen once, so each test has a process of its own.

The entry points alone are tested on the simulator, in test_c.py.
"""

import importlib.util
import textwrap

import pytest
from support import run_python

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch: pip install 'cupool[torch]'"),
]

INSTALLED = """
import gc, cupool, cupy, pytest, torch
MIB = 2**20
pool = cupool.install(limit="1GiB", libraries=["cupy", "torch"])

def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")
"""


def run(code):
    run_python(INSTALLED + textwrap.dedent(code))


def test_pytorch_and_cupy_share_the_pool():
    run("""
        host = torch.arange(8 * MIB)
        tensor = host.cuda()
        address = tensor.data_ptr()
        assert pool.used_bytes() == 64 * MIB and torch.equal(tensor.cpu(), host)
        assert (cupy.asarray(tensor).get() == host.numpy()).all()
        del tensor
        assert cupy.empty(64 * MIB, "u1").data.ptr == address == empty(64 * MIB).data_ptr()
        assert empty(0).data_ptr() == 0
        torch.cuda.empty_cache()
        assert pool.total_bytes() == 0

        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory. Tried to allocate 2.00 GiB"):
            empty(2048 * MIB)

        assert cupool.install(limit="1GiB", libraries=["torch"]) is pool
        cupool.uninstall()
        tensor = empty(MIB)
        assert pool.used_bytes() == MIB
        torch.cuda.set_per_process_memory_fraction(0.25)
        assert pool.get_limit() == torch.cuda.get_device_properties(0).total_memory // 4
    """)


def test_streams_are_heeded():
    run("""
        def keep_busy(stream):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**9)

        host = torch.ones(64 * MIB, dtype=torch.uint8)
        foreign = cupy.cuda.runtime.streamCreateWithFlags(1)
        for side in (torch.cuda.Stream(), torch.cuda.ExternalStream(foreign)):
            source, copy, zeros = host.cuda(), empty(64 * MIB), torch.zeros_like(host).cuda()
            address = source.data_ptr()
            keep_busy(side)
            with torch.cuda.stream(side):
                copy.copy_(source)
            source.record_stream(side)
            del source
            successor = empty(64 * MIB).copy_(zeros)
            assert successor.data_ptr() != address
            torch.cuda.synchronize()
            assert torch.equal(copy.cpu(), host) and empty(64 * MIB).data_ptr() == address
            del copy, zeros, successor
            torch.cuda.empty_cache()

        # What one of PyTorch's own streams has finished with goes to the others.
        with torch.cuda.stream(torch.cuda.Stream()):
            address = empty(64 * MIB).data_ptr()
        torch.cuda.synchronize()
        assert empty(64 * MIB).data_ptr() == address

        # An external stream may die before its tensors.
        with torch.cuda.stream(side):
            tensor = empty(MIB)
        cupy.cuda.runtime.streamDestroy(foreign)
        del tensor
        torch.cuda.empty_cache()
        assert pool.total_bytes() == 0
    """)


def test_a_graph_keeps_its_memory():
    run("""
        host = torch.arange(MIB)
        source, result, graph = host.cuda(), torch.zeros_like(host).cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(10):
                result.copy_(source.clone())
            pool.free_all_blocks()
        assert 8 * MIB <= pool.snapshot().graph_bytes < 16 * MIB
        others = [torch.zeros_like(host).cuda() for _ in range(4)]
        graph.replay()
        assert torch.equal(result.cpu(), host) and not any(other.cpu().any() for other in others)

        del source, result, graph, others
        gc.collect()
        torch.cuda.synchronize()
        from cupool.cli._doctor.checks.rig import eventually
        assert eventually(lambda: torch.cuda.empty_cache() or pool.total_bytes() < 8 * MIB)
    """)


def test_graphs_with_one_pool_share_their_temporaries():
    run("""
        sources = [torch.full((MIB,), number, dtype=torch.uint8).repeat(64).cuda() for number in range(3)]
        result, graphs = empty(64 * MIB), [torch.cuda.CUDAGraph() for _ in sources]
        for graph, source in zip(graphs, sources):
            with torch.cuda.graph(graph, pool=None if graph is graphs[0] else graphs[0].pool()):
                result.copy_(source.clone())
        assert 64 * MIB <= pool.snapshot().graph_bytes < 128 * MIB
        for number in (2, 0, 1):
            graphs[number].replay()
            assert (result.cpu() == number).all()
    """)


def test_a_model_learns():
    run("""
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 14 * 14, 1)).cuda()
        inputs, targets = torch.randn(16, 3, 16, 16, device="cuda"), torch.randn(16, 1, device="cuda")
        optimiser, losses = torch.optim.Adam(model.parameters()), []
        for _ in range(100):
            optimiser.zero_grad()
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        assert losses[-1] < losses[0] / 10 and pool.stats().hits > 1000
    """)


def test_installing_too_late_says_so():
    run_python("""
        import cupool, cupy, pytest, torch
        torch.cuda.init()
        with pytest.raises(cupool.CupoolError, match="too late for cupool to serve PyTorch"):
            cupool.install(libraries=["cupy", "torch"])
        assert type(cupy.get_default_memory_pool()) is cupy.cuda.MemoryPool
    """)


def test_a_pytorch_without_the_callbacks_is_refused():
    run_python("""
        import cupool, pytest, torch
        del torch._C._CUDAPluggableAllocator.set_record_stream_fn
        with pytest.raises(cupool.CupoolError, match="has no set_record_stream_fn"):
            cupool.install(libraries=["torch"])
        assert torch.cuda.get_allocator_backend() != "pluggable"
    """)
