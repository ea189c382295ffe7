"""Compiles the library's own sources into the extension, and puts the programs beside it.

SLOTBAG_PROGRAMS names the bin directory of a build that has them already. "none" leaves them out,
for a distribution whose package depends on another that has them.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Command, Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parents[2]
HEADER = ROOT / "client/lib/slotbag.h"
GIVEN = os.environ.get("SLOTBAG_PROGRAMS")
CC = shlex.split(os.environ.get("CC", "cc"))
PKG_CONFIG = shlex.split(os.environ.get("PKG_CONFIG", "pkg-config"))
HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")

PROGRAMS = ["bin/slotbagd", "bin/slotbag"]
# What the build needs: Debian's name for each, and a command that succeeds if it is there.
NEEDS = {
    "make": ["make", "--version"],
    "gcc": [*CC, "--version"],
    "clang": [*shlex.split(os.environ.get("CLANG", "clang")), "--version"],
    "bpftool": [os.environ.get("BPFTOOL", str(ROOT / "scripts/find-bpftool")), "version"],
    "pkgconf": [*PKG_CONFIG, "--version"],
    "liburing-dev": [*PKG_CONFIG, "liburing"],
    "libbpf-dev": [*PKG_CONFIG, "libbpf"],
    "libmicrohttpd-dev": [*PKG_CONFIG, "libmicrohttpd"],
    "libjansson-dev": [*PKG_CONFIG, "jansson"],
    "systemtap-sdt-dev": [*CC, "-E", "-include", "sys/sdt.h", "-xc", os.devnull],
    "python3-dev": ["test", "-e", f"{sysconfig.get_path('include')}/Python.h"],
}
# Each of these is built if its libraries are there. Using one that is not says what it needs.
OPTIONAL = {
    "libexec/slotbag/slotbag-connector": ["libpq", "openssl"],
    "libexec/slotbag/slotbag-cluster": ["libcurl", "libcrypto"],
    "libexec/slotbag/top": ["ncursesw"],
    "libexec/slotbag/trace": ["libdw", "libelf"],
}


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in ROOT.glob(pattern))


def succeeds(*command: str) -> bool:
    return bool(shutil.which(command[0])) and not subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ).returncode


def make_programs(build: Path) -> list[str]:
    if missing := [package for package, check in NEEDS.items() if not succeeds(*check)]:
        names = " ".join(missing)
        sys.exit(f"slotbag: cannot build the package. Install what Debian calls: {names}"
                 "\n`make deps` in a checkout does that. The wheel of `make wheel` needs none.")
    programs = PROGRAMS + [name for name in OPTIONAL if succeeds(*PKG_CONFIG, *OPTIONAL[name])]
    command = ["make", "-s", f"-j{os.cpu_count()}", "-C", str(ROOT), f"BUILD={build}"]
    if subprocess.run([*command, *(str(build / name) for name in programs)]).returncode:
        sys.exit("slotbag: cannot build the programs, for the reason above. `make deps` in a "
                 "checkout installs all that they need.")
    return programs


class BuildWithPrograms(build_ext):
    def run(self) -> None:
        build = Path(GIVEN).parent if GIVEN else Path(self.build_temp).resolve()
        if GIVEN == "none":
            programs = []
        else:
            programs = [*PROGRAMS, *OPTIONAL] if GIVEN else make_programs(build)
        super().run()
        package = Path(self.get_ext_fullpath("slotbag._slotbag")).parent
        for name in *PROGRAMS, *OPTIONAL:
            (package / name).unlink(missing_ok=True)
        for name in programs:
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(build / name, package / name)


class BuildLaunchers(Command):
    """In place of build_scripts, which takes every script for text."""

    def initialize_options(self) -> None:
        self.build_dir: str | None = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_scripts", "build_dir"))

    def get_source_files(self) -> list[str]:
        return ["launcher.c"]

    def run(self) -> None:
        scripts = Path(str(self.build_dir))
        scripts.mkdir(parents=True, exist_ok=True)
        flags = shlex.split(f"{os.environ.get('CFLAGS', '-O2')} {os.environ.get('LDFLAGS', '')}")
        options = ["-D_GNU_SOURCE", f"-I{ROOT}", *flags, "-o", str(scripts / "slotbag")]
        subprocess.run([*CC, *self.get_source_files(), *options], check=True)
        shutil.copy(scripts / "slotbag", scripts / "slotbagd")


if not HEADER.exists():
    sys.exit("slotbag: the binding is built from a whole checkout, since it contains the library")

(exports,) = files("client/python/extension/exports.map")
(version,) = re.findall(r'SLOTBAG_VERSION "(.*)"', HEADER.read_text())

setup(
    version=version,
    license="MIT",
    packages=find_packages(include=["slotbag", "slotbag.*"]),
    include_package_data=False,
    package_data={"slotbag": ["py.typed", "*.pyi"]},
    scripts=[] if GIVEN == "none" else ["launcher.c"],
    ext_modules=[
        Extension(
            "slotbag._slotbag",
            sources=files("client/python/extension/*.c", "client/lib/*.c", "shm/*.c",
                          "common/*.c"),
            depends=files("client/python/extension/*.h", "client/lib/*.h", "shm/*.h",
                          "common/*.h"),
            include_dirs=[str(ROOT)],
            define_macros=[
                ("_GNU_SOURCE", None),
                ("_FILE_OFFSET_BITS", "64"),
                ("SB_BINDIR", '"/usr/local/bin"'),
                # Static TLS can run out when a process loads many extensions, and fail the import.
                ("SB_THREAD_LOCAL", "_Thread_local"),
                ("SLOTBAG_NO_INLINE", None),
            ],
            extra_compile_args=["-std=gnu11", "-pthread", "-fvisibility=hidden", "-fno-plt"],
            extra_link_args=["-pthread", f"-Wl,--version-script={exports}"],
            py_limited_api=HAS_GIL,
        )
    ],
    cmdclass={"build_ext": BuildWithPrograms, "build_scripts": BuildLaunchers},
    # A free-threaded Python has no stable ABI, so its wheel is for its own version only.
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if HAS_GIL else {},
)
