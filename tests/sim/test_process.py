"""Contexts, fork, injected faults, and starting the simulator."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
from support import run_python

PAGE = 2 * 2**20


@pytest.mark.parametrize(
    "call", ["MemAlloc_v2(cu.out, 8)", "StreamQuery(0)", "StreamIsCapturing(2, cu.out)", "CtxSynchronize()"]
)
def test_a_new_thread_has_no_context(cu, call):
    assert cu.in_thread(lambda: eval(f"cu.{call}", {"cu": cu}), context=False) == 201
    assert cu.caught("no current context")


def test_retaining_does_not_make_a_context_current(cu, sim):
    assert cu.device + 1 not in sim.active_contexts()
    context = cu.get("DevicePrimaryCtxRetain", cu.device + 1)
    assert cu.device + 1 in sim.active_contexts()
    assert cu.get("CtxGetDevice") == cu.device
    cu.ok("CtxPushCurrent_v2", context)
    assert cu.get("CtxGetDevice") == cu.device + 1
    assert (cu.get("CtxPopCurrent_v2"), cu.get("CtxGetDevice")) == (context, cu.device)


def test_the_last_release_ends_a_context(cu, sim):
    device = cu.device - 1
    cu.get("DevicePrimaryCtxRetain", device)
    cu.ok("DevicePrimaryCtxRelease_v2", device)
    assert device not in sim.active_contexts()
    assert cu.DevicePrimaryCtxRelease_v2(device) == 201
    assert cu.caught("not retained")


def test_a_reset_destroys_what_is_in_the_context(cu, sim):
    before, identity = sim.live_objects(), cu.ask("CtxGetId", 0)
    pointer, mapped, _ = cu.alloc(), cu.reserve(PAGE), cu.record(cu.stream())
    cu.map(mapped, cu.create())
    cu.ok("DevicePrimaryCtxReset_v2", cu.device)
    assert all(sim.live_objects()[name] == before[name] for name in ("streams", "events", "allocations"))
    assert cu.CtxGetId(0, cu.out) == 709
    assert cu.MemAlloc_v2(cu.out, 8) == 709 and cu.caught("has been reset")
    cu.get("DevicePrimaryCtxRetain", cu.device)
    assert cu.ask("CtxGetId", 0) != identity
    assert cu.MemsetD8Async(pointer, 0, 1, 0) and cu.caught("not mapped")
    assert cu.MemsetD8Async(mapped, 0, 1, 0) and cu.caught("no access")


def test_injected_faults(cu, sim):
    sim.reset()
    sim.fail("cuMemAlloc", nth=2)
    assert [cu.MemAlloc_v2(cu.out, 8) for _ in range(3)] == [0, 2, 0]
    sim.fail(None, nth=2, error=700)
    assert [cu.StreamQuery(0), cu.CtxGetDevice(cu.out), cu.StreamQuery(0)] == [0, 700, 0]
    sim.fail("cuStreamQuery", nth=2, forever=True)
    assert [cu.StreamQuery(0) for _ in range(3)] == [0, 999, 999]
    assert sim.calls() == {"cuMemAlloc": 3, "cuStreamQuery": 5, "cuCtxGetDevice": 1}
    sim.reset()
    assert (sim.calls(), cu.StreamQuery(0)) == ({}, 0)


def test_entry_points_by_name_and_version(cu):
    def address(name):
        return ctypes.cast(cu.library[name], ctypes.c_void_p).value

    def look_up(name, version):
        found = ctypes.c_void_p()
        cu.ok("GetProcAddress_v2", name, ctypes.byref(found), version, 0, None)
        return found.value

    assert look_up(b"cuStreamGetCaptureInfo", 12000) == address("cuStreamGetCaptureInfo_v2")
    assert look_up(b"cuStreamGetCaptureInfo", 13000) == address("cuStreamGetCaptureInfo_v3")
    assert ctypes.CFUNCTYPE(ctypes.c_int)(look_up(b"cuArrayCreate", 13000))() == cu.GetExportTable(0, 0) == 801


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("configure(devices=17)", ValueError, "devices must be from 0 to 16"),
        ("configure(capacity='lots')", ValueError, "capacity must be"),
        ("enable(streams='fast')", ValueError, "'lazy', 'eager' or 'busy'"),
        ("configure(max_mappings=0)", ValueError, "max_mappings must be a whole number of 1 or more"),
        ("configure(host_nodes='8GiB')", ValueError, "host_nodes must be a list of sizes"),
        ("configure(host_nodes=2)", ValueError, "host_nodes must be a list of sizes"),
        ("configure(host_nodes=[-1])", ValueError, "each size in host_nodes must be"),
        ("configure(host_nodes=[0] * 17)", ValueError, "16 nodes at most"),
        ("configure(context_bytes=None)", ValueError, "context_bytes must be"),
        ("configure(fresh_fences=True)", ValueError, "'complete' or 'pending'"),
        ("host_bytes(16)", ValueError, "node must be from 0 to 15"),
        ("configure(size=1)", TypeError, "the options are devices, capacity"),
        ("fail('cuMemAlloc_v2')", ValueError, "unversioned"),
        ("fail('cuMemAlloc', nth=0)", ValueError, "nth"),
        ("held_bytes(-1)", ValueError, "device must be"),
        ("drain(0x12340)", ValueError, "not a live stream"),
    ],
)
def test_bad_arguments(sim, call, error, words):
    with pytest.raises(error, match=words):
        eval(f"sim.{call}", {"sim": sim})


def test_configure_changes_only_what_it_is_given(sim, cupy):
    sim.configure(capacity="1GiB")
    sim.configure(devices=2)
    assert (cupy.cuda.runtime.getDeviceCount(), cupy.cuda.runtime.memGetInfo()[1]) == (2, 2**30)


def test_without_cupy_and_after_a_fork():
    run_python("""
        import ctypes, os, sys
        sys.modules["cupy"] = None
        from cupool import sim
        from cupool._util.errors import DriverError

        def status_in_child():
            if not (pid := os.fork()):
                sim.reset()
                status = driver.cuInit(0)
                os._exit(status if sim.calls() == {"cuInit": 1} else 99)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        assert not sim.enabled()
        try:
            sim.calls()
            sys.exit("no error")
        except DriverError as error:
            assert "enable()" in str(error)
        sim.enable()
        driver = ctypes.CDLL("libcuda.so.1")
        assert sim.enabled() and driver.cuDeviceGetCount(bytes(4)) == 3
        assert status_in_child() == 0
        assert driver.cuInit(0) == 0
        assert status_in_child() == 3
    """)


def test_after_cupy_is_imported_and_leaving_its_kernel_cache_alone(tmp_path):
    result = run_python(
        """
        import cupy
        from cupy.cuda.runtime import getDeviceCount
        from cupool import sim
        sim.enable(devices=3)
        assert getDeviceCount() == 3 and sim.active_contexts() == set()
        cupy.cuda.Device(2).use()
        kept = (cupy.ones(4) + 1).sum(), cupy.cuda.Stream(), cupy.random.default_rng(0).random(4)
        assert sim.active_contexts() == {2} and sim.violations() == []
        """,
        env={"CUPY_CACHE_DIR": tmp_path},
    )
    assert (result.stderr, list(tmp_path.iterdir())) == ("", [])


def test_the_fixture_fails_a_test_that_leaves_a_violation(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "conftest.py", tmp_path)
    (tmp_path / "test_it.py").write_text(
        "import ctypes\ndef test_it(sim): ctypes.CDLL('libcuda.so.1').cuStreamQuery(ctypes.c_void_p(99))"
    )
    result = run_python("import pytest; exit(pytest.main())", {"CUPOOL_TEST_GPU": None}, cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert "cuStreamQuery: stream 0x63 is destroyed" in result.stdout


def test_another_driver_is_already_loaded(tmp_path):
    other = tmp_path / "other.so"
    command = [shutil.which("cc"), "-shared", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", other]
    subprocess.run(command, input=b"int cuInit(void) { return 0; }", check=True)
    code = "import ctypes, sys, cupool.sim; ctypes.CDLL(sys.argv[1]); cupool.sim.enable()"
    assert "already loaded a real CUDA driver" in run_python(code, args=[other], check=False).stderr
