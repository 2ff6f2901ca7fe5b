"""Runs the example notebook in a real kernel."""

import re
from pathlib import Path

import nbformat
import numpy as np
import psutil
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

NOTEBOOK = Path(__file__).parent.parent / "examples/notebook.ipynb"
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

# Jupyter interrupts a kernel by sending SIGINT to its process group, and so to Ray's processes too.
INTERRUPTED_RUN = """
import os, signal

class Interrupt:
    def on_train_result(self, result):
        if result["training_iteration"] == 2:
            os.killpg(os.getpgrp(), signal.SIGINT)

assert os.getpgrp() == os.getpid()
config = {"env": Corridor, "run": "DQN", "config": keys | {"num_env_runners": 1}}
headrace.train(config | {"config": config["config"] | {"callbacks": Interrupt}}, output="run")
"""
RESUMED_RUN = """
steps = headrace.load_results("run")["num_env_steps_sampled_lifetime"][-1]
result = headrace.train(config | {"stop": {"timesteps_total": int(steps) + 400}}, output="run", resume=True)
print(result.metrics["num_env_steps_sampled_lifetime"] - steps, signal.getsignal(signal.SIGTERM).name)
"""


def executed(cells, **options):
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, kernel_name="python3", timeout=200, **options).execute()
    return [cell.outputs for cell in notebook.cells]


def code_cells():
    return [cell for cell in nbformat.read(NOTEBOOK, as_version=4).cells if cell.cell_type == "code"]


def printed(outputs, stream="stdout"):
    return "".join(output.text for output in outputs if output.get("name") == stream)


def arrays_in(text):
    return [np.array(numbers.split(), float) for numbers in re.findall(r"\[(.*?)\]", text)]


def test_the_notebook_learns_the_exact_q_values_and_shows_one_line_of_progress():
    cells = code_cells()
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    _, training, plot, q_values, tuning, evaluation = executed(cells)

    (line,) = [output.data["text/plain"] for output in training if output.output_type == "display_data"]
    assert "12,000 steps" in line
    messages = printed(training, "stderr")
    assert "DQN on __main__:Corridor: 1 x 4 envs on Ray" in messages
    assert not re.search("[\r\x1b]|Notice|steps/s", messages)
    assert "image/png" in plot[-1].data

    distances = np.arange(5, 0, -1)
    np.testing.assert_allclose(arrays_in(printed(q_values))[0], 0.9 ** (distances - 1), atol=0.03)
    per_step = 0.5 * 0.9 / (1 - 0.5 * 0.9)  # the expected discount over one step that may slip
    np.testing.assert_allclose(arrays_in(printed(tuning))[-1], per_step**distances / 0.9, atol=0.06)
    assert printed(evaluation) == "mean return: 1.0\n"


@pytest.mark.long
def test_an_interrupted_run_is_saved_and_the_same_kernel_resumes_it():
    definitions, training = code_cells()[:2]
    keys = new_code_cell(training.source.partition("stop =")[0])
    living = new_code_cell("import psutil\nprint(*[child.pid for child in psutil.Process().children(recursive=True)])")
    cells = [definitions, keys, new_code_cell(INTERRUPTED_RUN), new_code_cell(RESUMED_RUN), living]
    *_, interrupted, resumed, children = executed(cells, allow_errors=True)
    assert interrupted[-1].ename == "KeyboardInterrupt"
    assert "Interrupted. Checkpoint: " in printed(interrupted, "stderr")
    assert printed(resumed) == "400 SIG_DFL\n"
    assert not any(psutil.pid_exists(int(pid)) for pid in printed(children).split())
