"""Real file systems that are full or read-only, each mounted for one command alone."""

import os
import shlex
import subprocess
import sys

import pytest

import jaxrl4llm
from tests.support import ONE_DEVICE, ROOT, as_arguments, assert_trees_identical


def on_a_small_disk(finished, tmp_path, before, *arguments):
    """Runs a command on `disk/run`, a copy of the finished run, which is then copied to `after`."""
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f"""set -e; cd {shlex.quote(str(tmp_path))}; mount -t tmpfs -o size=16m none disk
        cp -r {shlex.quote(str(finished.path))} disk/run; {before}
        status=0; "$@" || status=$?; cp -r disk after; exit $status"""
    alone = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]
    command = [*alone, "sh", "-c", script, "sh", sys.executable, "-m", "jaxrl4llm", *arguments]
    options = {"capture_output": True, "text": True, "timeout": 300}
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def leaving(kilobytes):
    fill = "cat /dev/zero > disk/filler 2> /dev/null || true"
    return f"rm disk/run/report.html; {fill}; truncate -s -{kilobytes}K disk/filler"


@pytest.mark.parametrize(
    ("before", "status", "message"),
    [
        (leaving(0), 1, "Make room"),
        (leaving(150), 1, "checkpoints: No space left on device"),
        ("mount -o remount,ro disk", 2, "Read-only file system"),
    ],
    ids=["full", "full in a save", "read-only"],
)
def test_a_run_stops_with_one_message_and_goes_on_elsewhere(
    flags, finished, tmp_path, before, status, message
):
    longer = flags | {"steps": 8, "out": "disk/run"}
    result = on_a_small_disk(finished, tmp_path, before, "train", "grpo", *as_arguments(longer))
    assert result.returncode == status and message in result.stderr.rpartition("error: ")[2]
    kept = jaxrl4llm.load(f"{tmp_path}/after/run", mesh=ONE_DEVICE)
    assert_trees_identical(kept.params, finished.params)
    resumed = jaxrl4llm.train("grpo", **longer | {"out": tmp_path / "after/run"})
    assert [step["step"] for step in resumed.metrics] == list(range(1, 9))


def test_an_export_that_fills_the_disk_leaves_nothing(finished, tmp_path):
    result = on_a_small_disk(finished, tmp_path, leaving(60), "export", "disk/run", "disk/model")
    assert result.returncode == 2 and "No space left" in result.stderr
    assert {entry.name for entry in (tmp_path / "after").iterdir()} == {"run", "filler"}
