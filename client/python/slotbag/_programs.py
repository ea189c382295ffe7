"""What the `slotbag` command does already is left to it."""

import errno
import os
from typing import Any

from . import _slotbag

RunDir = tuple[int, bytes]


def find_command() -> str:
    import shutil  # here and below: these would be most of the time that `import slotbag` takes

    own = os.path.join(os.path.dirname(__file__), "bin")
    command = shutil.which("slotbag", path=own) or shutil.which("slotbag")
    if command is None:
        raise FileNotFoundError(
            errno.ENOENT, "the slotbag command is neither in this package nor on the PATH"
        )
    return command


def run(*arguments: str, run_dir: RunDir | None) -> str:
    import subprocess

    environment = dict(os.environ)
    if run_dir:
        kind, path = run_dir
        environment["SLOTBAG_DIR"] = os.fsdecode(path) if kind == _slotbag.NAMED_RUN_DIR else ""
    done = subprocess.run(
        [find_command(), *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    # A program that ignores SIGCHLD sees 0 for every exit.
    if done.returncode or (done.stderr and not done.stdout):
        raise OSError(done.stderr.strip() or f"slotbag ended with status {done.returncode}")
    return done.stdout


def report(*names: str, run_dir: RunDir | None) -> dict[str, Any]:
    import json

    parsed: dict[str, Any] = json.loads(run("status", "--json", *names, run_dir=run_dir))
    return parsed


def status(name: str | None = None) -> dict[str, Any]:
    """What `slotbag status --json` prints: the daemon, and one pool or all of them."""
    return report(run_dir=None) if name is None else report(name, run_dir=_slotbag.locate(name))
