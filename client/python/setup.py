"""Compiles the library's own sources into the extension, and puts the programs beside it.

SLOTBAG_PROGRAMS names a directory with slotbagd and slotbag already built, or is "none".
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parents[2]
HEADER = ROOT / "client/lib/slotbag.h"
PROGRAMS = ["slotbagd", "slotbag"]


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in ROOT.glob(pattern))


def make_programs(build: Path) -> Path | None:
    targets = [str(build / "bin" / name) for name in PROGRAMS]
    make = ["make", "-s", "-C", str(ROOT), f"BUILD={build}", *targets]
    if shutil.which("make") and subprocess.run(make).returncode == 0:
        return build / "bin"
    print("slotbag: cannot build slotbagd (`make deps` installs what it needs), so this package "
          "will look for it on the PATH", file=sys.stderr)
    return None


class BuildWithPrograms(build_ext):
    def run(self) -> None:
        super().run()
        package = Path(self.get_ext_fullpath("slotbag._slotbag")).parent
        for name in PROGRAMS:
            (package / name).unlink(missing_ok=True)
        given = os.environ.get("SLOTBAG_PROGRAMS")
        if given == "none":
            return
        if source := Path(given) if given else make_programs(Path(self.build_temp).resolve()):
            for name in PROGRAMS:
                shutil.copy(source / name, package)


if not HEADER.exists():
    sys.exit("slotbag: the binding is built from a whole checkout, since it contains the library")

(exports,) = files("client/python/extension/exports.map")
(version,) = re.findall(r'SLOTBAG_VERSION "(.*)"', HEADER.read_text())

setup(
    version=version,
    packages=["slotbag"],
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
            ],
            extra_compile_args=["-std=gnu11", "-pthread", "-fvisibility=hidden", "-fno-plt"],
            extra_link_args=["-pthread", f"-Wl,--version-script={exports}"],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildWithPrograms},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
