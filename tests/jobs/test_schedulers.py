"""The scheduler configurations in examples/."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("example", ["nightly.crontab", "nightly.service", "nightly.sbatch"])
def test_scheduler_examples_run_in_a_minimal_environment(workspace, example):
    """Each command line runs as under its scheduler: in another working directory, with a minimal environment."""
    launcher = workspace.directory / "venv/bin/epiduck"
    launcher.parent.mkdir(parents=True)
    launcher.write_text(f'#!/bin/sh\nexec {sys.executable} -m epiduck "$@"\n')
    launcher.chmod(0o755)
    workspace.write_betas("a.tsv", s1=0.25)
    text = (EXAMPLES / example).read_text().replace("/srv/epiduck", str(workspace.directory))
    if example.endswith("crontab"):
        text = text.splitlines()[-1].split(maxsplit=5)[5]
    elif example.endswith("service"):
        text = dict(line.split("=", 1) for line in text.splitlines() if "=" in line)["ExecStart"]
    minimal_environment = {name: os.environ[name] for name in ("HOME", "PYTHONPATH") if name in os.environ}
    subprocess.run(
        ["sh", "-c", text],
        cwd="/",
        env={**minimal_environment, "PATH": "/usr/bin:/bin"},
        check=True,
        capture_output=True,
    )
    assert workspace.read_means() == {"s1": 0.25}
