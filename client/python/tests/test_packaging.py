"""The other tests run on an installed wheel. These cover the other ways to arrive."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import DEADLINE, SOURCE, output_of, run_python

import slotbag

PACKAGE = Path(slotbag.__file__).parent
USE = "import slotbag; slotbag.Pool('made', slots=1).borrow().release()"
UNUSABLE = "Name: hidden\nDescription: hidden\nVersion: 99\nRequires: what-is-not-there\n"


def install_from_git(tmp_path, *hidden):
    """Into tmp_path/site, as on a host that lacks the `hidden` libraries."""
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for folder in "bpf", "client", "common", "daemon", "scripts", "shm":
        shutil.copytree(SOURCE.parents[1] / folder, checkout / folder)
    shutil.copy(SOURCE.parents[1] / "Makefile", checkout)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Test"]:
        subprocess.run(["git", *command], cwd=checkout, env={"PATH": os.defpath}, check=True)
    for library in hidden:
        (tmp_path / f"{library}.pc").write_text(UNUSABLE)

    url = f"git+file://{checkout}#subdirectory=client/python"
    options = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--target", site]
    quickly = {"PATH": os.environ["PATH"], "CFLAGS": "-O0 -g0", "PKG_CONFIG_PATH": str(tmp_path)}
    done = run_python("-m", "pip", "install", *options, url, env=quickly)
    shutil.rmtree(checkout)
    return done


def test_pip_installs_from_git_with_the_daemon(tmp_path):
    output_of(install_from_git(tmp_path, "libpq", "libcurl", "ncursesw", "libdw"))
    site = tmp_path / "site"
    environment = {**os.environ, "PYTHONPATH": str(site)}
    output_of(run_python("-c", USE, env=environment))
    assert "made" in output_of(run_python("-m", "slotbag", "status", env=environment))
    assert b"made" in subprocess.check_output([site / "bin/slotbag", "status"])
    assert Path(f"/proc/{slotbag.status()['daemon']['pid']}/exe").samefile(
        site / "slotbag/bin/slotbagd"
    )
    nowhere = f"postgresql:///shop?host={tmp_path}"
    with pytest.raises(OSError, match="need slotbag-connector.*libpq and OpenSSL"):
        slotbag.Pool("database", slots=1, connect=nowhere, fail_fast=True).borrow(DEADLINE)


def test_pip_fails_and_names_what_the_daemon_needs(tmp_path):
    done = install_from_git(tmp_path, "liburing", "jansson")
    assert done.returncode and not (tmp_path / "site").exists()
    assert "Install what Debian calls: liburing-dev libjansson-dev\n" in done.stderr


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
