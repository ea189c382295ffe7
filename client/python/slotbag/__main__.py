"""`python3 -m slotbag` is the `slotbag` command that came with this package."""

import os
import signal
import sys

from ._programs import find_command

try:
    command = find_command()
except FileNotFoundError as error:
    sys.exit(f"slotbag: {error.strerror}")
# Python ignores these, and a job under `slotbag run` would inherit that.
for ignored in signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(ignored, signal.SIG_DFL)
os.execv(command, ["slotbag", *sys.argv[1:]])
