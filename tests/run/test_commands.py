"""`cupool run` with a command in place of a Python file."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from run.command import DRY, MPIRUN, PATH, README_JOB, RUN, write_script

from cupool._util.errors import CupoolError
from cupool.cli._run._target import as_command
from cupool.trace import read_trace

LAUNCHER = f"""#!{sys.executable}
import sys
from recon.cli import main
if __name__ == "__main__":
    sys.exit(main())
"""
PACKAGE = """import cupy, helper, multiprocessing
def work():
    return helper.make(2000)
def main():
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    volume = helper.make(1000)
"""


@pytest.fixture
def installed(tmp_path):
    """The environment of a program that is installed, and allocates through a library that is too."""
    packages = tmp_path / "env/site-packages"
    write_script(tmp_path / "env/bin/recon", LAUNCHER)
    write_script(packages / "recon/__init__.py", "")
    write_script(packages / "recon/cli.py", PACKAGE)
    write_script(packages / "recon/__main__.py", "import helper\nvolume = helper.make(1000)")
    write_script(packages / "helper.py", "import cupy\ndef make(size):\n    return cupy.empty(size, 'b')")
    return {"PATH": f"{tmp_path}/env/bin:{PATH}", "PYTHONPATH": str(packages)}


def sites(usage):
    return [use["site"].rpartition("site-packages/")[2] for use in usage["sites_at_peak"]]


def test_a_console_scripts_memory_goes_to_its_own_package(run, installed, tmp_path):
    (tmp_path / "recon").mkdir()  # as in the project's checkout
    found = json.loads(run("", *DRY, "--json", "recon", env=installed).stdout)
    assert (found["verdict"], sites(found)) == ("fits", ["recon/cli.py:8 (main)"])
    assert [sites(child) for child in found["children"]] == [["recon/cli.py:3 (work)"]]


def test_so_does_that_of_python_with_a_module(run, installed):
    found = json.loads(run("", *DRY, "--json", "python", "-um", "recon", "-m", "other", env=installed).stdout)
    assert sites(found) == ["recon/__main__.py:2 (<module>)"]


def test_a_shell_script_with_one_python_is_that_job(run, tmp_path):
    write_script(tmp_path / "job.sh", '#!/bin/sh\nexport PYTHONPATH=src\necho "$1"\npython job.py\nexit 3')
    result = run("import cupy\nx = cupy.empty(1234, 'b')", *DRY, "--json", "--trace", "job.csv", "./job.sh", "a b")
    printed, found = result.stdout.splitlines()
    found = json.loads(found)
    assert (result.returncode, printed, found["peak_live_bytes"], found["children"]) == (3, "a b", 1234, [])
    assert "exit status 3" in found["reason"]
    assert [(path.name, read_trace(path).peak_live_bytes) for path in tmp_path.glob("*.csv")] == [("job.csv", 1234)]


def test_steps_that_follow_each_other_do_not_share_the_gpu(run):
    result = run("import cupy\nx = cupy.empty(600 << 20, 'b')", *DRY, "sh", "-c", "python job.py && python job.py")
    assert len(re.findall(r"^cupool: process \d+: estimated peak live 600.00 MiB", result.stderr, re.MULTILINE)) == 2
    assert "verdict: fits in 1.00 GiB" in result.stderr


def test_ranks_are_named_and_told_once_what_vmm_would_save(run, tmp_path):
    write_script(tmp_path / "mpirun", MPIRUN)
    options = ["--simulate", "32GiB", "--savings", "--trace", "job.csv"]
    summary = run(README_JOB, *options, "./mpirun", "python", "job.py").stderr
    heads = re.findall(r"^cupool: (rank \d): .* \(process \d+, (\w+) backend\)\n  The lines", summary, re.MULTILINE)
    assert heads == [("rank 0", "malloc"), ("rank 1", "malloc")]
    assert "The job's largest rank needs a 12.5 GiB GPU with CuPy's pool" in summary
    assert summary.count("With --backend vmm it would need 7.5") == summary.count("ipc_memory()") == 1
    assert sorted(path.name for path in tmp_path.glob("*.csv")) == ["job.rank0.csv", "job.rank1.csv"]


@pytest.mark.parametrize(
    ("rank", "options", "is_told"), [(0, [], True), (1, [], False), (0, ["--backend=malloc"], False)]
)
def test_where_each_rank_has_its_own_run_only_the_first_mentions_vmm(run, rank, options, is_told):
    env = {"PMI_RANK": str(rank), "PMI_SIZE": "2"}
    summary = run(README_JOB, "--simulate", "16GiB", *options, "job.py", env=env).stderr
    assert summary.startswith(f"cupool: rank {rank}: estimated peak live")
    assert ("--backend vmm" in summary, "ipc_memory()" in summary) == (is_told, is_told)


def test_ranks_that_left_no_figures_keep_the_job_from_fitting(run):
    summary = run("import cupy\ncupy.empty(8)", *DRY, "env", "PMI_RANK=0", "PMI_SIZE=4", "python", "job.py").stderr
    assert "3 ranks left no figures" in summary and "verdict: unknown" in summary


def test_a_signal_reaches_the_command_and_comes_back_as_its_status(tmp_path):
    command = [*RUN, "sh", "-c", "echo ready; exec sleep 600"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        job.stdout.readline()
        job.terminate()
        _, summary = job.communicate(timeout=120)
    assert job.returncode == -signal.SIGTERM
    assert summary.startswith("cupool: no process of this command used cupy through cupool")


@pytest.mark.parametrize(
    ("name", "text", "is_executable", "words"),
    [
        ("job.py", "#!/bin/sh\n", True, None),
        ("job", "import cupy\n", True, None),
        ("job", "#!/usr/bin/env python3\n", False, None),
        ("job", "#!/usr/bin/env python3\n", True, ["./job"]),
        ("job.sh", "python job.py\n", False, ["/bin/sh", "./job.sh"]),
        ("job.sh", "#!/bin/bash\n", False, "chmod"),
    ],
)
def test_a_file_is_told_by_its_name_and_first_line(tmp_path, monkeypatch, name, text, is_executable, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    os.chmod(name, 0o755 if is_executable else 0o644)  # noqa: PTH101
    if words == "chmod":
        with pytest.raises(CupoolError, match=r"chmod \+x job.sh"):
            as_command(name)
    else:
        assert as_command(name) == words


def test_a_script_whose_interpreter_is_missing(run, tmp_path):
    write_script(tmp_path / "job.sh", "#!/no/such/shell\n")
    result = run("", "--html", "job.html", "job.sh")
    assert (result.returncode, "the interpreter on its first line does not exist" in result.stderr) == (126, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.py", "job.sh"]
