"""The Python program of docs/tutorial.md."""

import subprocess
import sys

from support import SOURCE


def test_the_tutorial_prints_what_it_shows(monkeypatch, tmp_path):
    monkeypatch.setenv("TUTORIAL_PYTHON", sys.executable)
    follow = SOURCE.parents[1] / "tests/system/follow-tutorial"
    subprocess.run([follow, "From Python", tmp_path], check=True)
