"""A Windows pipe is not UTF-8, and our output has Greek letters."""

import os
import subprocess
import sys

import pytest


def output(folder, encoding, *arguments):
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    command = [sys.executable, "-m", "bench", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ("list",),
        ("run", "--suite", "digits-lt", "--profile", "smoke", "--method", "fedavg", "--attack", "fgsm"),
    ],
    ids=["list", "run"],
)
def test_a_cp1252_pipe_gets_all_of_the_output(tmp_path, arguments):
    piped = output(tmp_path, "cp1252", *arguments).decode("utf-8")
    with pytest.raises(UnicodeEncodeError):
        piped.encode("cp1252")
    assert "digits-lt" in piped
