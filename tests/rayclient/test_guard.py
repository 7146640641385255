import subprocess

import pytest

from raygate.rayclient.cancel import GUARD_EXIT_CODE, guarded


def run(shell, log):
    with log.open("ab") as output:
        return subprocess.call([shell, "-c", guarded("echo ran")], stdout=output, stderr=output)


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_submission_passes_once_unless_it_is_cancelled(tmp_path, shell):
    first, second = tmp_path / "job-driver-1.log", tmp_path / "job-driver-2.log"
    (tmp_path / "job-driver-2-cancel.log").touch()
    assert [run(shell, log) for log in (first, first, second)] == [0, GUARD_EXIT_CODE, GUARD_EXIT_CODE]
    assert (first.read_text(), second.read_text()) == ("ran\n", "")
