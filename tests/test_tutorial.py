"""The tutorial's commands and snippets run as they are written, in their order."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parent.parent / "docs/tutorial.md"
STEP = re.compile(r"^```python\n(?P<code>.*?)^```|^    (?P<command>headrace [^\n]*)", re.S | re.M)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_tutorial_ends_with_a_policy_that_heats_only_a_cold_room():
    env, *steps = STEP.finditer(TUTORIAL.read_text())
    Path("heater.py").write_text(env["code"])
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for step in steps:
        command = ["sh", "-c", step["command"]] if step["command"] else [sys.executable, "-c", step["code"]]
        done = subprocess.run(command, capture_output=True, text=True, env=variables)
        assert done.returncode == 0, done.stderr
        assert "Notice" not in done.stderr
    assert done.stdout == "[1 0]\n"
