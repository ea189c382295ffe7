"""The other tests run on an installed wheel. These cover the other ways to arrive."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import SOURCE, output_of, run_python

import slotbag

PACKAGE = Path(slotbag.__file__).parent
USE = "import slotbag; slotbag.Pool('made', slots=1).borrow().release()"


def test_pip_installs_from_git_with_the_daemon(tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for folder in "bpf", "client", "common", "daemon", "scripts", "shm":
        shutil.copytree(SOURCE.parents[1] / folder, checkout / folder)
    shutil.copy(SOURCE.parents[1] / "Makefile", checkout)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Test"]:
        subprocess.run(["git", *command], cwd=checkout, env={"PATH": os.defpath}, check=True)

    url = f"git+file://{checkout}#subdirectory=client/python"
    options = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--target", site]
    quickly = {"PATH": os.environ["PATH"], "CFLAGS": "-O0 -g0"}
    output_of(run_python("-m", "pip", "install", *options, url, env=quickly))
    shutil.rmtree(checkout)

    environment = {**os.environ, "PYTHONPATH": str(site)}
    output_of(run_python("-c", USE, env=environment))
    assert "made" in output_of(run_python("-m", "slotbag", "status", env=environment))
    assert Path(f"/proc/{slotbag.status()['daemon']['pid']}/exe").samefile(
        site / "slotbag/slotbagd"
    )


def test_a_missing_daemon_is_explained_in_one_line(tmp_path):
    environment = {**os.environ, "SLOTBAGD": str(tmp_path / "slotbagd")}
    last_line = run_python("-c", USE, env=environment).stderr.splitlines()[-1]
    assert "cannot start the daemon" in last_line and "install it" in last_line


def test_the_extension_is_for_the_stable_abi_and_exports_only_itself():
    (extension,) = PACKAGE.glob("*.abi3.so")
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", extension], text=True)
    assert symbols.split()[2:] == ["PyInit__slotbag"]


def test_the_stubs_match_the_extension():
    stubs = (PACKAGE / "_slotbag.pyi").read_text()
    module = sys.modules["slotbag._slotbag"]
    declared = {}
    exec(f"from __future__ import annotations\n{stubs}", declared)

    def names(namespace):
        return {name for name in namespace if not name.startswith("__")}

    assert names(vars(module)) <= names(declared) | names(declared["__annotations__"])
    for kind in "Lease", "Pool", "Request", "RespCounter":
        assert names(vars(declared[kind])) == names(vars(getattr(module, kind)))


def test_the_command_says_what_the_wheel_lacks():
    done = run_python("-m", "slotbag", "top")
    assert done.returncode == 1 and "the Python package has no `top`" in done.stderr
