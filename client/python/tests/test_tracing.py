import json
import os
import signal
import subprocess

import pytest

from slotbag._programs import find_command


@pytest.mark.skipif(os.geteuid() != 0, reason="tracing needs root")
def test_the_probes_are_found_in_the_extension(pool, start):
    command = find_command(), "trace", "--json", "--stacks"
    trace = start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert "those that join" in trace.stderr.readline()
    with pool.borrow(), pytest.raises(TimeoutError):
        pool.borrow(timeout=0.01)
    trace.send_signal(signal.SIGINT)
    (wait,) = (event for event in map(json.loads, trace.stdout) if event["event"] == "wait")
    assert wait["outcome"] == "timed out"
    assert wait["pid"] == wait["behind"]["pid"] == os.getpid()
    assert wait["stack"][0]["file"].startswith("_slotbag")
