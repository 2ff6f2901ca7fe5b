"""Runs the GPU check as a user would, at its quick size. Without a GPU, it makes the same steps on the CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

SCRIPT = Path(__file__).parent.parent / "benchmarks" / "gpu_check.py"
# Importing any of these fails in the check's processes, as it would with only the core dependencies and pytest.
NOT_INSTALLED = ("ale_py", "cv2", "hypothesis", "matplotlib", "pandas", "pygame", "pyarrow")


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.xdist_group("ray")
@pytest.mark.timeout(600)
def test_the_report_has_every_figure_and_says_which_device_made_them(tmp_path):
    for module in NOT_INSTALLED:
        Path(f"{module}.py").write_text(f"raise ModuleNotFoundError('No module named {module}', name='{module}')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])}
    environment["PYTEST_ADDOPTS"] = "-p no:hypothesispytest"  # its plugin would not be installed either
    command = [sys.executable, SCRIPT, "--quick", "--report", "report.md"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr

    report = Path("report.md").read_text()
    assert report in done.stdout
    assert ("No GPU was used" in report) == (jax.default_backend() == "cpu")
    assert re.search(r"Tests: \d+ passed", report)
    assert f"jax {jax.__version__}" in report
    rows = {cells[1].strip(): cells[2:-1] for cells in (line.split("|") for line in report.splitlines()) if cells[1:]}
    _, vector_task, image_task = rows["trained through Ray"]
    assert re.match(r" [1-9]", vector_task)
    assert re.match(r" [1-9]", image_task)
    for choice in ("static count", "each update", "command buffer", "pinned_host", "device_put", "asynchronous"):
        light = next(cells[0] for name, cells in rows.items() if choice in name)
        assert re.match(r" [1-9][\d,]*; \d+% of bare", light), choice


@pytest.mark.slow
def test_a_check_that_has_no_time_for_its_steps_does_not_pass():
    script = "import gpu_check; gpu_check.BUDGET_S = 0; gpu_check.main()"
    command = [sys.executable, "-c", script, "--report", Path("report.md").absolute()]
    done = subprocess.run(command, cwd=SCRIPT.parent, capture_output=True, text=True, timeout=200)
    assert done.returncode == 1
    assert "GPU check: INCOMPLETE" in done.stdout
    assert "No time was left for the tests." in done.stdout
