import json
import os
import subprocess
import textwrap

import pytest
from run.command import DRY, PATH, RUN


@pytest.fixture
def run(tmp_path):
    """Writes `code` to job.py, and runs the command there."""

    def run(code, *arguments, command=RUN, env=None, **options):
        (tmp_path / "job.py").write_text(textwrap.dedent(code).lstrip("\n"))
        return subprocess.run(
            [*command, *arguments],
            cwd=tmp_path,
            env={**os.environ, "PATH": PATH, **(env or {})},
            capture_output=True,
            text=True,
            timeout=120,
            **options,
        )

    return run


@pytest.fixture
def dry(run):
    def dry(code, *options):
        result = run(code, *DRY, *options, "--json", "job.py")
        return json.loads(result.stdout.splitlines()[-1]), result

    return dry
