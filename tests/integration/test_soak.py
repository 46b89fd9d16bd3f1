"""A short soak. `make soak` runs a long one."""

import subprocess
import sys

from tests.support import ROOT


def test_runs_and_exports_outlive_random_kills():
    command = [sys.executable, "-m", "tests.soak", "--kills", "13"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("flash", "SIGTERM", "SIGKILL", "an export"))
