"""PyTorch's memory snapshots."""

import gzip
import pickle

import pytest

from cupool._util.errors import InputError
from cupool.trace import Report
from cupool.trace._readers._read import open_log, read
from cupool.trace._report._summarise import summarise

FRAMES = [
    {"filename": "CUDACachingAllocator.cpp", "line": 0, "name": "malloc"},
    {"filename": "/env/site-packages/torch/nn/linear.py", "line": 9, "name": "forward"},
    {"filename": "train.py", "line": 12, "name": "step"},
]


def entry(action, addr, size, time):
    return {"action": action, "addr": addr, "size": size, "stream": 0, "time_us": time, "frames": FRAMES}


def snapshot():
    """One earlier block of 1000 bytes lives throughout, and one of 300 is freed on the way."""
    blocks = [
        {"size": 1024, "requested_size": 1000, "state": "active_allocated", "frames": []},
        {"size": 512, "requested_size": 20, "state": "active_allocated", "frames": FRAMES},
        {"size": 512, "requested_size": 300, "state": "inactive", "frames": []},
    ]
    return {
        "segments": [{"device": 1, "address": 4096, "total_size": 2048, "stream": 0, "blocks": blocks}],
        "device_traces": [
            [],
            [
                entry("segment_alloc", 1 << 20, 512, 10),
                entry("alloc", 1 << 20, 50, 10),
                entry("free_requested", 5632, 300, 20),
                entry("free_completed", 5632, 300, 20),
                {"action": "oom", "device_free": 0, "size": 1 << 40, "stream": 0, "frames": []},
                entry("free_requested", 1 << 20, 50, 30),
                entry("segment_free", 1 << 20, 512, 30),
                entry("alloc", 5120, 20, 1_000_010),
            ],
        ],
    }


def save(tmp_path, data):
    (tmp_path / "snapshot").write_bytes(data)
    return tmp_path / "snapshot"


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_earlier_blocks_count_towards_the_peak(tmp_path, protocol):
    trace = read(save(tmp_path, gzip.compress(pickle.dumps(snapshot(), protocol))))
    assert trace.size.tolist() == [300, 1000, 50, 300, 50, 20]
    assert (trace.peak_live_bytes, set(trace.device.tolist())) == (1350, {1})
    assert "2 blocks older than its recording" in trace.warnings[0]


def test_sites_times_and_bytes_held(tmp_path):
    log = open_log(save(tmp_path, pickle.dumps(snapshot())))
    (rows,) = log.batches()
    events, held = rows.events, rows.held
    stack = events["stack"][-1]
    assert log.stacks.sites[stack] == "train.py:12 (step)"
    assert log.stacks.frames(stack) == ("train.py:12 (step)", "/env/site-packages/torch/nn/linear.py:9 (forward)")
    assert events["time"][-1] == 1
    assert held.tolist() == [2048, 2048, 2560, 2560, 2560, 2560, 2048]
    assert (log.allocations, log.frees, log.failures) == (2, 2, 1)


@pytest.mark.parametrize("events", [[], [{"action": "alloc", "addr": 4096, "size": 1000, "stream": 0}]])
def test_pytorch_2_0_keeps_a_blocks_stack_in_its_history(tmp_path, events):
    older = {"addr": 4608, "real_size": 8, "frames": [{"filename": "old.py", "line": 1, "name": "gone"}]}
    history = [{"addr": 4096, "real_size": 1000, "frames": FRAMES[1:]}, older]
    blocks = [
        {"size": 1024, "state": "active_allocated", "history": history},
        {"size": 1024, "state": "inactive", "history": [older]},
    ]
    segment = {"device": 0, "address": 4096, "total_size": 2048, "stream": 0, "blocks": blocks}
    summary = summarise(open_log(save(tmp_path, pickle.dumps({"segments": [segment], "device_traces": [events]}))))
    assert [(use.site, use.bytes, len(use.frames)) for use in summary.stacks_at_end] == [
        ("train.py:12 (step)", 1000, 2)
    ]


ALLOCATING = [
    "torch::unwind::unwind()",
    "torch::CapturedTraceback::gather(bool, bool, bool)",
    "torch::cuda::(anonymous namespace)::gather_with_cpp()",
    "c10::cuda::CUDACachingAllocator::Native::DeviceCachingAllocator::malloc(int, unsigned long, CUstream_st*)",
    "at::TensorBase at::detail::_empty_generic<long>(c10::ArrayRef<long>, c10::Allocator*)",
]
OPERATOR = [
    "at::_ops::empty_memory_format::call(c10::ArrayRef<c10::SymInt>)",
    "torch::autograd::VariableType::(anonymous namespace)::convolution_backward(c10::DispatchKeySet)",
    "at::_ops::convolution_backward::call(at::Tensor const&)",
]
ENGINE = ["torch::autograd::Engine::evaluate_function(std::shared_ptr<torch::autograd::GraphTask>&)", "__clone"]


@pytest.mark.parametrize(
    ("names", "site"),
    [
        (
            [*OPERATOR, "torch::autograd::generated::ConvolutionBackward0::apply(std::vector<at::Tensor>&&)", *ENGINE],
            "ConvolutionBackward0::apply",
        ),
        ([*OPERATOR, "torch::autograd::AccumulateGrad::apply(std::vector<at::Tensor>&&)"], "AccumulateGrad::apply"),
        ([*OPERATOR, "torch::autograd::InputBuffer::add(unsigned long)", *ENGINE], "InputBuffer::add"),
        ([*OPERATOR, "main"], "aten::convolution_backward"),
        (["??", "void app::Solver::grow<float>(int)", "main"], "app::Solver::grow"),
        (["??"], "(no call site)"),
    ],
)
def test_a_block_with_only_cpp_frames_gets_one_that_means_something(tmp_path, names, site):
    frames = [{"filename": "??", "line": 0, "name": name} for name in ALLOCATING + names]
    path = save(tmp_path, pickle.dumps({"device_traces": [[{**entry("alloc", 512, 8, 0), "frames": frames}]]}))
    assert summarise(open_log(path)).sites_at_peak[0].site == site
    exported = Report(path, folder="", pytorch=True).pytorch()
    assert summarise(open_log(save(tmp_path, exported))).sites_at_peak[0].site == site


HASH = "cxy" + "abc234" * 8 + "z"


@pytest.mark.parametrize(
    "file",
    [
        "/tmp/torchinductor_user/ab/cab123.py",
        r"C:\Temp\torchinductor_user\ab\cab123.py",
        f"/scratch/my_cache/xy/{HASH}.py",
        "/home/user/torch_compile_debug/run_1/model__0/output_code.py",
        "<eval_with_key>.12",
        "/tmp/fx_generated_abc123.py",
    ],
)
def test_generated_code_is_no_call_site(tmp_path, file):
    def sites(outer):
        made = [[{"filename": file, "line": line, "name": "call"}, *outer] for line in range(5)]
        events = [{**entry("alloc", 512 * at, 8, at), "frames": frames} for at, frames in enumerate(made, 1)]
        summary = summarise(open_log(save(tmp_path, pickle.dumps({"device_traces": [events]}))))
        return [(use.site, use.bytes) for use in summary.sites_at_peak]

    assert sites(FRAMES[1:]) == [("train.py:12 (step)", 40)]
    assert sites(FRAMES[1:2]) == [("/env/site-packages/torch/nn/linear.py:9 (forward)", 40)]
    assert sites([]) == [("(generated code)", 40)]


def test_generated_code_is_no_call_site_in_a_recorded_trace(tmp_path):
    rows = ["Action,Pointer,Size,Stream,Site,Host,Stack,Frames"]
    for line in (1, 2):
        made = f"/tmp/torchinductor_user/ab/cab123.py:{line} (call)"
        rows.append(f"allocate,{line},8,0,{made},0,{2 * line},0|train.py:12 (step)|{made}#buf0 = empty()")
    summary = summarise(open_log(save(tmp_path, "\n".join(rows).encode())))
    assert [(use.site, use.bytes) for use in summary.sites_at_peak] == [("train.py:12 (step)", 16)]


def test_a_snapshot_with_no_history(tmp_path):
    assert read(save(tmp_path, pickle.dumps(snapshot()["segments"]))).peak_live_bytes == 1020


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_no_code_runs(tmp_path, protocol):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(InputError, match="could run code" if protocol else "no header"):
        read(save(tmp_path, pickle.dumps({"segments": [Touch()]}, protocol)))
    assert not (tmp_path / "ran").exists()


def test_a_cut_off_snapshot_is_read_as_far_as_it_goes(tmp_path):
    many = {"segments": [], "device_traces": [[entry("alloc", 512 * i, 8, i) for i in range(1, 9000)]]}
    data = pickle.dumps(many)
    trace = read(save(tmp_path, data[: len(data) // 2]))
    assert 4000 < trace.blocks < 5000
    assert "cut off" in trace.warnings[0]


def test_damage_anywhere_gives_a_trace_or_a_message(tmp_path):
    data = pickle.dumps(snapshot())
    refused = 0
    for at in range(2, len(data), 3):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x15]) + data[at + 1 :]):
            try:
                read(save(tmp_path, damaged))
            except InputError:
                refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weights": 1}, "not a PyTorch memory snapshot"),
        ({"device_traces": [[{"action": "alloc", "size": 1}]]}, "event 0 of device 0 has no 'addr'"),
        ({"device_traces": [[entry("alloc", 1, -1, 0)]]}, "'size' in event 0 of device 0"),
        ({"device_traces": [[5]]}, "event 0 of device 0 is not laid out"),
    ],
)
def test_other_data(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(save(tmp_path, pickle.dumps(content)))
