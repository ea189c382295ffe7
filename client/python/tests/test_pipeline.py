"""The pipeline example, and the how-to that quotes it."""

import os
import re
import textwrap

from support import SOURCE, output_of, run_python, wait_until

EXAMPLE = SOURCE / "examples/pipeline.py"


def test_the_example_loses_no_frame_and_leaves_no_pool(run_dir):
    output = output_of(run_python(EXAMPLE, "200"))
    assert output.startswith("199 of 200 frames were recorded intact; dead letters: [13]\n")
    wait_until(lambda: not os.listdir(run_dir / "pools"))


def test_the_how_to_quotes_the_example_as_it_is():
    page = (SOURCE.parents[1] / "docs/how-to/pipeline.md").read_text()
    quotes = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    program = EXAMPLE.read_text()
    assert quotes
    for quote in quotes:
        assert quote in program or textwrap.indent(quote, "    ") in program
