"""The error's last line is something that this user can do, at a line of their own code."""

import json
import re
import subprocess
import sys
import sysconfig
import textwrap
import threading
import types

import pytest

import cupool

MiB = 1 << 20


@pytest.fixture
def fail(pool, cupy, tmp_path, monkeypatch):
    """Runs a program that has `cupy` and `volume()`, as job.py, and returns its error's text."""
    monkeypatch.chdir(tmp_path)

    def fail(program, **variables):
        (tmp_path / "job.py").write_text(textwrap.dedent(program).lstrip(), encoding="utf-8")
        code = compile((tmp_path / "job.py").read_bytes(), str(tmp_path / "job.py"), "exec")
        namespace = {"cupy": cupy, "volume": lambda: cupy.empty((100, 512, 512), "float32"), **variables}
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError) as caught:
            exec(code, namespace)
        text = str(caught.value)
        namespace.clear()
        return text

    return fail


def advice(text):
    assert text.splitlines()[-1].startswith("Most likely to help: ")
    return text.partition("Most likely to help: ")[2]


def library(cupy, source):
    """A module that seems to be installed."""
    module = types.ModuleType("imaging._filters")
    module.cupy = cupy
    exec(compile(textwrap.dedent(source), "/env/site-packages/imaging/_filters.py", "exec"), vars(module))
    return module


@pytest.mark.parametrize(
    ("program", "line"),
    [
        ("kept = [volume()[0] for _ in range(20)]", 1),
        ("kept = {i: volume()[:, i] for i in range(20)}", 1),
        ("kept = list(volume()[: 1 + i % 3] for i in range(20))", 1),
        ("kept = [{'row': volume()[0]} for _ in range(20)]", 1),
        ("kept = tuple(map(lambda _: volume()[0], range(20)))", 1),
        ("def rows():\n    while True:\n        yield volume()[0]\nkept = list(rows())", 3),
        ("def row():\n    whole = volume()\n    return whole[0]\nkept = cupy.stack([row() for _ in range(20)])", 4),
    ],
)
def test_views_that_are_still_being_collected(fail, program, line):
    text = fail(program)
    assert re.search(r"the line that failed holds 10 views.* that keep 1000.00 MiB alive", text)
    assert re.match(rf"call .copy\(\) on the views that you collect at .*job.py:{line}\b", advice(text))


def test_collected_views_are_told_from_the_arrays_in_work(fail):
    text = fail("kept = [volume().copy()[0] for _ in range(20)]")
    assert "holds 9 views of 1.00 MiB that keep 900.00 MiB alive" in text and "holds an array of 100.00 MiB" in text
    assert "which would free 891.00 MiB" in advice(text)


@pytest.mark.parametrize("item", ["volume()", "(lambda whole: (whole, whole[0]))(volume())"])
def test_whole_arrays_that_are_being_collected(fail, item):
    text = advice(fail(f"kept = [{item} for _ in range(20)]"))
    assert text.startswith("keep fewer results at once at job.py:1") and ".copy()" not in text


def test_the_failed_arrays_shape(fail):
    text = fail("def make():\n    return cupy.empty((3, 1024, 2**17), 'f4')\nmake()")
    assert text.splitlines()[1].startswith(
        "Unable to allocate 1.50 GiB for an array with shape (3, 1024, 131072) and data type float32, "
        "at job.py:2 (make), called from job.py:3 (<module>)"
    )
    assert advice(text).startswith("check the shapes and dtypes in `cupy.empty((3, 1024, 2**17), 'f4')` at job.py:2")
    assert "Unable to allocate 2.00 GiB, at job.py:1" in fail("cupy.cuda.alloc(2 << 30)")


FILTERS = """
    def blur(image):
        padded = cupy.empty((300, 512, 512), "float32")
        corner = cupy.empty((200, 512, 512), "int32")[0]
        return cupy.empty((500, 512, 512), "float32")

    def hessian(image):
        return [cupy.empty_like(image) for _ in range(20)]
"""


@pytest.mark.parametrize(
    ("program", "call"),
    [
        ("x = volume()\ny = imaging.blur(x)", "imaging.blur(x)"),
        ("x = volume()\né = ['é', imaging.blur(\n    x)]", "imaging.blur( x)"),
        ("def step(data):\n    return imaging.blur(data['x'])\nstep({'x': volume()})", "imaging.blur(data['x'])"),
    ],
)
def test_a_library_calls_temporaries(fail, cupy, program, call):
    text = advice(fail(program, imaging=library(cupy, FILTERS)))
    assert text.startswith(f"split `{call}` at job.py:2 into smaller pieces")
    assert (
        "Its input takes 100.00 MiB. Its own temporary arrays take 500.00 MiB: 300.00 MiB with shape "
        "(300, 512, 512) and data type float32; 200.00 MiB with shape (200, 512, 512) and data type int32."
    ) in text
    assert not re.search(r"del |\.copy\(\)|padded|corner|_filters", text)


def test_a_library_calls_own_half_built_list(fail, cupy):
    text = advice(fail("x = volume()\nimaging.hessian(x)", imaging=library(cupy, FILTERS)))
    assert text.startswith("split `imaging.hessian(x)` at job.py:2") and "9 arrays of 100.00 MiB each" in text


def test_a_call_with_no_source_is_named_by_its_function(pool, cupy):
    with pytest.raises(MemoryError) as caught:
        exec(
            compile("imaging.blur(None)", "<stdin>", "exec"), {"imaging": library(cupy, FILTERS.replace("500", "600"))}
        )
    assert advice(str(caught.value)).startswith("split `imaging.blur` at <stdin>:1 ")


@pytest.mark.parametrize(
    "program",
    [
        "x = cupy.empty(600 << 20, 'b')\ny = x.copy()",
        "x = cupy.empty(600 << 20, 'b')\ndef twice(a): return a.copy()\ntwice(x)",
        "x = cupy.empty((600, 1 << 20), 'b'); flat = x.ravel()\ny = flat.copy()",
        "class Job:\n    def run(self): return self.x.copy()\nj = Job(); j.x = cupy.empty(600 << 20, 'b'); j.run()",
        "parts = [volume() for _ in range(6)]\ncupy.concatenate(parts)",
    ],
)
def test_the_calls_own_input_is_not_to_be_deleted(fail, program):
    text = advice(fail(program))
    assert re.match(r"split `.*` at job.py:2 .* Its input takes 600.00 MiB\.", text) and "del " not in text


def test_an_outer_calls_argument_is_not_counted_as_the_input(fail):
    text = advice(fail("def f(a):\n    b = a.copy()\n    return b.copy()\nx = cupy.empty(400 << 20, 'b')\nf(x)"))
    assert text.startswith("split `b.copy()` at job.py:3") and "Its input takes 400.00 MiB." in text


def test_the_variable_to_delete_is_not_the_larger_input(fail):
    text = advice(fail("x = cupy.empty(400 << 20, 'b')\nold = cupy.empty(300 << 20, 'b')\ny = x.copy()"))
    assert re.match(r"free [\d.]+ MiB before job.py:3: del .* Start here: `old`", text)


def test_a_librarys_variables_are_not_the_users_to_change(fail, cupy, monkeypatch):
    imaging = library(cupy, "rows = [cupy.empty((100, 1 << 20), 'b')[0] for _ in range(9)]")
    imaging.__file__ = "/env/site-packages/imaging/_filters.py"
    monkeypatch.setitem(sys.modules, imaging.__name__, imaging)
    text = fail("cupy.empty(200 << 20, 'b')")
    assert "`rows` in imaging._filters holds 9 views" in text
    assert "before job.py:1" in advice(text) and "rows" not in advice(text)
    imaging.rows.clear()


def test_a_console_scripts_line_is_not_the_users(pool, cupy):
    app = library(cupy, "def main():\n    cupy.empty(2 << 30, 'b')")
    script = "def start():\n    try: app.main()\n    except MemoryError as error: texts.append(str(error))"
    namespace = {"app": app, "texts": []}
    exec(compile(script, f"{sysconfig.get_path('scripts')}/recon", "exec"), namespace)
    thread = threading.Thread(target=namespace["start"])  # so that no frame of this file is on the stack
    thread.start()
    thread.join()
    assert "`cupy.empty` at imaging/_filters.py:2" in advice(namespace["texts"][0])


TOO_MUCH = "x = cupy.empty(600 << 20, 'b')\ny = x.copy()"


def test_another_gpu_that_has_room(fail, pool, sim, cupy):
    sim.configure(devices=2)
    contexts = sim.active_contexts()
    assert "move some of the work to gpu1, inside `with cupy.cuda.Device(1):`" in advice(fail(TOO_MUCH))
    assert sim.active_contexts() - {0} == contexts - {0}
    with cupy.cuda.Device(1):
        outside = cupy.cuda.Memory(200 * MiB)
    assert advice(fail(TOO_MUCH)).endswith("It has 824.00 MiB free.")
    inside = pool.device(1).malloc(300 * MiB)
    assert "gpu1" not in advice(fail(TOO_MUCH))
    del outside, inside


def test_pinned_memory_is_shown(fail, pool, cupy):
    before = pool.snapshot()
    kept = cupy.cuda.alloc_pinned_memory(64 * MiB)
    now = pool.snapshot()
    assert now.pinned_live_bytes - before.pinned_live_bytes == 64 * MiB <= now.pinned_bytes
    assert "of pinned host memory" in now._repr_html_() and "of pinned host memory" in fail(TOO_MUCH)
    del kept


def run_with(**flags):
    return {"CUPOOL_RUN": json.dumps({"pool": flags})}


@pytest.mark.parametrize(
    ("environment", "instruction"),
    [
        ({}, '`cupool.install(overflow="1GiB")`'),
        ({"CUPOOL_INSTALL": "0"}, '`cupool.install(overflow="1GiB")`'),
        ({"CUPOOL_INSTALL": "1"}, "`CUPOOL_OVERFLOW=1GiB` in its environment"),
        (run_with(), "`cupool run --overflow 1GiB`"),
    ],
)
def test_an_option_is_given_as_the_job_was_started(fail, monkeypatch, environment, instruction):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert instruction in fail(TOO_MUCH)


@pytest.mark.parametrize(
    ("environment", "argument", "instruction"),
    [
        ({}, "700MiB", '`cupool.install(limit="1000MiB")`'),
        ({"CUPY_GPU_MEMORY_LIMIT": str(700 * MiB)}, None, "`CUPY_GPU_MEMORY_LIMIT=1000MiB`"),
        (run_with(limit="700MiB"), "700MiB", "`cupool run --limit 1000MiB`"),
        (run_with(limit=None), "700MiB", '`cupool.install(limit="1000MiB")`'),
        (run_with(limit=None), None, "`size=1000 * 2**20` in your call of `set_limit`"),
    ],
)
def test_a_limit_is_raised_where_it_was_set(fail, monkeypatch, environment, argument, instruction):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    pool = cupool.install(limit=argument)
    if not pool.get_limit():
        pool.set_limit(700 * MiB)
    assert instruction in advice(fail(TOO_MUCH.replace("600", "400")))


def test_a_real_run_gets_its_flag_and_shows_pinned_memory(tmp_path):
    (tmp_path / "job.py").write_text(
        "import cupy\nbuffer = cupy.cuda.alloc_pinned_memory(64 << 20)\nx = cupy.random.randint(0, 10, size=10**8)\n"
    )
    command = [sys.executable, "-m", "cupool", "run", "--simulate", "8GiB", "--limit", "600MiB", "job.py"]
    text = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300).stderr
    assert "shape (100000000,)" in text and re.search(r"held up to 6\d.00 MiB of pinned host memory", text)
    assert re.search(r"help: raise the limit .* `cupool run --limit \d+MiB`", text)
