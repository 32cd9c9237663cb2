"""Running R's reference tools in tests."""

import shutil
import subprocess

import pandas as pd
import pytest


def run_r_script(directory, script):
    """Run `script` in `directory`, and return the out.csv that it writes. Skips the test if a package is missing."""
    if not shutil.which("Rscript"):
        pytest.skip("needs R")
    process = subprocess.run(["Rscript", "-e", script], cwd=directory, capture_output=True, text=True)
    if "no package called" in process.stderr:
        pytest.skip(process.stderr)
    assert process.returncode == 0, process.stderr
    return pd.read_csv(directory / "out.csv")
