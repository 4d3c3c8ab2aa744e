"""`%load_ext cupool`, in a real kernel."""

import re
import tempfile
import textwrap
from dataclasses import dataclass

import pytest
from jupyter_client.manager import KernelManager

START = """
    import cupool.sim
    cupool.sim.enable(capacity="16GiB", data=False)
    import cupy as cp

    def work(gibibytes):
        scratch = cp.empty(10 << 30, "b")
        return cp.empty(gibibytes << 30, "b")
"""


@dataclass
class Cell:
    text: str = ""
    html: str = ""
    result: str | None = None
    error: str | None = None

    def take(self, message):
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            self.text += content["text"]
        elif kind == "display_data":
            self.text += content["data"]["text/plain"]
            self.html += content["data"]["text/html"]
        elif kind == "execute_result":
            self.result = content["data"]["text/plain"]
        elif kind == "error":
            self.error = f"{content['ename']}: {content['evalue']}"


@pytest.fixture(scope="module")
def client():
    # A socket's path must be short, which pytest's own folders are not.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", folder)
        manager = KernelManager(transport="ipc", ip=f"{folder}/socket", connection_file=f"{folder}/kernel.json")
        manager.start_kernel(cwd=folder)
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(timeout=300)
            # So that each garbage collection need not walk the modules.
            client.execute_interactive("import cupy, gc; gc.freeze()", timeout=300)
            yield client
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


@pytest.fixture
def run(client):
    def run(code, fails=False):
        cell = Cell()
        reply = client.execute_interactive(textwrap.dedent(code).strip(), output_hook=cell.take, timeout=300)
        assert (reply["content"]["status"] == "error") == fails, cell
        return cell

    run("%reset -f")
    run(START)
    run("%load_ext cupool")
    run("%xmode Minimal")  # quicker to format
    assert "and 0 B is still live" in run("%cupool release out").text
    return run


def live_gibibytes(run):
    return float(run("print(cp.get_default_memory_pool().used_bytes() / 2**30)").text)


def test_what_is_held_and_by_whom(run):
    run("cache = {i: cp.empty((512, 512, 512), 'f')[0] for i in range(6)}")
    cell = run("%cupool")
    assert "`cache` in the notebook holds 6 views of 1.00 MiB that keep 3.00 GiB alive" in cell.text
    assert re.search(r"3.00 GiB 100% +6 blocks  In\[\d+\]:1 ", cell.text)
    assert "`cache` in the notebook" in cell.html
    assert not re.search(r"\.csv", run("import os; print(os.listdir())").text)


def test_a_cells_peak_and_its_lines(run):
    run("earlier = cp.empty(2 << 30, 'b')")
    cell = run("%%cupool\n\nkept = work(1)\nlen(kept)")
    assert "peak 13.00 GiB live (2.00 GiB before the cell, 3.00 GiB after it)" in cell.text
    assert re.search(
        r"10.00 GiB  91% +1 block  In\[\d+\]:6 \(work\), called from In\[\d+\]:3 \(<module>\)\n", cell.text
    )
    assert 'scratch = cp.empty(10 << 30, "b")' in cell.text and "earlier" not in cell.text
    assert cell.result == str(1 << 30)
    quiet = run("%%cupool\nlen(kept);")
    assert "allocated nothing" in quiet.text and quiet.result is None


@pytest.mark.parametrize("magic", ["", "%%cupool\n"])
def test_a_failed_cell_keeps_its_arrays_until_the_release(run, magic):
    run("%xmode Context")  # the default, which reads every frame's variables
    cell = run(f"{magic}work(10)", fails=True)
    assert re.search(r"OutOfMemoryError: .*`scratch` in work \(In\[\d+\]:7\) holds", cell.error, re.DOTALL)
    assert "it keeps 10.00 GiB of GPU memory alive. To free that, run: %cupool release" in cell.text
    assert live_gibibytes(run) == 10
    assert re.search(r"the saved traceback .* through `scratch` in work", run("%cupool").text)
    assert "released 10.00 GiB, and 0 B is still live" in run("%cupool release").text
    run("result = work(1)")


@pytest.mark.parametrize("between", [[], ["x = 1"]])
def test_the_second_failure_blames_the_first(run, between):
    run("work(10)", fails=True)
    for code in between:
        run(code)
    assert "help: run `%cupool release` and try again" in run("work(1)", fails=True).error
    run("%cupool release")
    run("result = work(1)")


def test_the_error_says_so_without_the_extension(run):
    run("%unload_ext cupool")
    run("%cupool", fails=True)
    assert run("work(10)", fails=True).text == ""
    assert "run `%load_ext cupool`, then `%cupool release` and try again" in run("work(1)", fails=True).error


def test_other_errors_get_a_notice_only_if_they_keep_much(run):
    run("held = cp.empty(1 << 30, 'b')\ndef check(array): raise ValueError")
    assert run("check(held)", fails=True).text == ""
    assert "keeps 2.00 GiB" in run("check(cp.empty(2 << 30, 'b'))", fails=True).text


def test_the_output_history(run):
    run("volume = cp.empty(10 << 30, 'b')")
    run("volume[:2]")
    assert "also held by `Out`" in run("%cupool").text
    run("del volume")
    error = run("cp.empty(10 << 30, 'b')", fails=True).error
    assert re.search(r"`Out\[\d+\]` in the notebook holds a view of 2 B", error)
    assert "help: run `%cupool release out`" in error
    run("%reset -f out")
    assert "help: run `%cupool release out`" in run("cp.empty(10 << 30, 'b')", fails=True).error
    assert "released 10.00 GiB" in run("%cupool release out").text
    assert (run("6 * 7").result, run("_").result) == ("42", "42")


def test_an_installed_pool_keeps_its_options(run):
    run("pool = cupool.install(limit='3GiB')")
    run("%reload_ext cupool")
    assert run("print(cp.get_default_memory_pool() is pool)").text == "True\n"
    run("cupool.uninstall()")
    assert "no longer installed" in run("%cupool", fails=True).text
    run("%reload_ext cupool")
    assert "limited" not in run("%cupool").text


def test_offload_and_restore(run):
    run("x = cp.empty(64 << 20, 'b'); model = {i: [cp.empty(32 << 20, 'b')] for i in range(4)}")
    assert "has 64.00 MiB on the GPU and 128.00 MiB in host memory" in run("%cupool offload model").text
    assert "128.00 MiB  of the memory above is in host memory" in run("%cupool").text
    assert "moved 64.00 MiB. The pool now has 0 B on the GPU" in run("%cupool offload").text
    assert run("print(cupool.sim.held_bytes())").text == "0\n"
    assert "moved 96.00 MiB" in run("%cupool restore x, model[2]  # two of them").text
    assert "moved 96.00 MiB" in run("%cupool restore x model").text
    assert "found no array" in run("%cupool offload work", fails=True).text
    assert "name 'y' is not defined" in run("%cupool offload y", fails=True).text
    assert "192.00 MiB on the GPU and 0 B in host memory" in run("%cupool restore").text


def test_following_the_advice_to_compact_keeps_the_one_pool(run):
    run("""
        pool = cp.get_default_memory_pool()
        pool.malloc(16000 << 20)
        kept = [pool.malloc(16 << 20) for _ in range(1000)][::2]
    """)
    error = run("pool.malloc(8000 << 20)", fails=True).error
    advice = re.search(r"Compaction would have freed .*help: run `(.*?)` in a cell", error, re.DOTALL)[1]
    run(f"{advice}\nlarge = pool.malloc(8000 << 20)\nassert cp.get_default_memory_pool() is pool")
    assert run("%cupool").text.count("gpu0 has") == 1


def test_the_advice_is_for_a_cell(run):
    error = run("kept = [cp.empty((512, 512, 512), 'f')[0] for _ in range(40)]", fails=True).error
    assert re.search(r"help: call .copy\(\) on the views that you collect at In\[\d+\]:1,", error)
    assert re.search(r'run `import cupool; cupool.install\(overflow="1GiB"\)` in a cell', error)
    error = run("x = cp.empty(10 << 30, 'b')\ny = x.copy()", fails=True).error
    assert re.search(r"help: split `x.copy\(\)` at In\[\d+\]:2 ", error)


def test_wrong_use(run):
    assert "not 'relese'" in run("%cupool relese", fails=True).text
    assert "takes no arguments" in run("%%cupool release\nx = 1", fails=True).text
