"""Compiles the library's own sources into the extension, and puts the programs beside it.

SLOTBAG_PROGRAMS names the bin directory of a build that has them already, or is "none".
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parents[2]
HEADER = ROOT / "client/lib/slotbag.h"
PROGRAMS = ["bin/slotbagd", "bin/slotbag"]
CONNECTOR = "libexec/slotbag/slotbag-connector"


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in ROOT.glob(pattern))


def make(build: Path, *programs: str) -> bool:
    command = ["make", "-s", "-C", str(ROOT), f"BUILD={build}"]
    targets = [str(build / program) for program in programs]
    return bool(shutil.which("make")) and subprocess.run([*command, *targets]).returncode == 0


def make_programs(build: Path) -> list[Path]:
    if not make(build, *PROGRAMS):
        print("slotbag: cannot build slotbagd (`make deps` installs what it needs), so this "
              "package will look for it on the PATH", file=sys.stderr)
        return []
    if not make(build, CONNECTOR):
        print("slotbag: cannot build the connector, which needs the headers of libpq and OpenSSL, "
              "so this package will have no pools of PostgreSQL or TLS", file=sys.stderr)
        return [build / program for program in PROGRAMS]
    return [build / program for program in [*PROGRAMS, CONNECTOR]]


class BuildWithPrograms(build_ext):
    def run(self) -> None:
        super().run()
        package = Path(self.get_ext_fullpath("slotbag._slotbag")).parent
        for program in *PROGRAMS, CONNECTOR:
            (package / Path(program).name).unlink(missing_ok=True)
        given = os.environ.get("SLOTBAG_PROGRAMS")
        if given == "none":
            return
        if given:
            built = [Path(given).parent / program for program in [*PROGRAMS, CONNECTOR]]
        else:
            built = make_programs(Path(self.build_temp).resolve())
        for path in built:
            shutil.copy(path, package)


if not HEADER.exists():
    sys.exit("slotbag: the binding is built from a whole checkout, since it contains the library")

(exports,) = files("client/python/extension/exports.map")
(version,) = re.findall(r'SLOTBAG_VERSION "(.*)"', HEADER.read_text())

setup(
    version=version,
    packages=find_packages(include=["slotbag", "slotbag.*"]),
    include_package_data=False,
    package_data={"slotbag": ["py.typed", "*.pyi"]},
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
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildWithPrograms},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
