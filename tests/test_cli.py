import json
import os
import pty
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from shutil import copytree, ignore_patterns

import pytest
from making import cli, command, experiment, write_config

import headrace

CHECKOUT = Path(__file__).parent.parent


def test_list_names_the_shipped_configs():
    files = (CHECKOUT / "configs/experiments").glob("*.yaml")
    assert {line.split()[0] for line in cli("list").stdout.splitlines()} == {file.stem for file in files}


def test_check_prints_only_json_even_if_the_env_prints():
    Path("noisy.py").write_text("import os\nfrom ledger import Ledger\nprint('hello')\nos.write(1, b'from C')\n")
    done = cli("check", "cartpole-dqn", "--json", "--env", "noisy:Ledger", "--set", "training_intensity=8")
    (trial,) = json.loads(done.stdout)
    assert set(trial) == {"name", "run", "env", "stop", "config", "derived", "notices"}
    assert trial["derived"]["updates_per_env_step"] == 8 / trial["config"]["train_batch_size"]
    assert "hello" in done.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["check", "cartpole-dqn", "--no-env", "--env", "absent:Env"]])
def test_help_and_check_without_the_env_import_nothing_heavy(arguments):
    done = cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert not imported & {"ray", "jax", "numba", "gymnasium", "numpy"}


def test_bad_input_exits_2_without_a_traceback_and_writes_nothing():
    done = cli("train", "cartpole-dqn", "--set", "gama=1")
    assert (done.returncode, done.stderr) == (2, "Error: --set: gama: is not a known key. Did you mean gamma?\n")
    assert list(Path().iterdir()) == []


def test_a_directory_that_holds_a_run_is_never_overwritten():
    Path("run").mkdir()
    Path("run/result.json").write_text("precious")
    done = cli("train", "cartpole-dqn", "--output", "run")
    assert done.returncode == 2
    assert "already holds a run" in done.stderr
    assert [path.read_text() for path in Path("run").iterdir()] == ["precious"]


@pytest.mark.slow
def test_a_failing_env_exits_1_with_its_traceback_and_the_command_can_be_repeated():
    config = write_config(experiment(env_config={"fault": {"kind": "raise", "at": 1}}))
    done = cli("train", config, "--output", "run")
    assert done.returncode == 1
    assert "ZeroDivisionError: the ledger does not balance" in done.stderr
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_breakpoint_in_an_env_works_and_progress_is_plain_off_a_terminal():
    Path("paused.py").write_text(
        "from ledger import Ledger\n"
        "class Env(Ledger):\n"
        "    def step(self, action):\n"
        "        if self.steps == 70:\n"
        "            breakpoint()\n"
        "        return super().step(action)\n"
    )
    done = cli("train", write_config(experiment(env="paused:Env")), input="p self.steps * 1000\nc\n")
    assert done.returncode == 0
    assert "(Pdb) 70000" in done.stdout
    assert "\x1b" not in done.stderr
    assert all(word in done.stderr for word in ("400 steps", "return", "steps/s", "updates/s", "ratio", "left"))
    assert len(list(Path("runs").glob("test-*/checkpoint_000002"))) == 1


@pytest.mark.slow
def test_progress_is_live_on_a_terminal():
    ours, theirs = pty.openpty()
    arguments = command("train", write_config(experiment()))
    with subprocess.Popen(arguments, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    assert process.returncode == 0
    assert b"\x1b[2K" in shown  # a line is erased and written again
    assert b"400 steps" in shown


def test_the_driver_of_a_run_through_ray_imports_neither_jax_nor_numba():
    imports = "import sys, headrace.run.launch, headrace.run.pipeline.ray.pipeline"
    code = f"{imports}; sys.exit(bool({{'jax', 'numba'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], timeout=100).returncode == 0


def test_the_wheel_holds_every_folder_under_one_name():
    source = copytree(CHECKOUT, "source", symlinks=True, ignore=ignore_patterns(".*", "build", "runs", "*.egg-info"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", source]
    subprocess.run(build, check=True, capture_output=True, timeout=200)
    names = set(zipfile.ZipFile(next(Path("dist").glob("*.whl"))).namelist())
    for folder in ("buffer", "actors", "learner", "cluster", "configs"):
        files = [
            path for path in (CHECKOUT / folder).rglob("*") if path.suffix == ".py" or path.parent.name == "experiments"
        ]
        assert files
        assert {f"headrace/{path.relative_to(CHECKOUT)}" for path in files} <= names
    assert all(name.startswith(("headrace/", "headrace-")) for name in names)


@pytest.mark.slow
def test_ctrl_c_saves_and_exits_130_even_if_it_kills_the_envs_simulator_and_the_reader_of_stderr():
    Path("fragile.py").write_text(
        "import os, signal\n"
        "from ledger import Ledger\n"
        "class Env(Ledger):\n"
        "    def step(self, action):\n"
        "        if self.steps == 300:\n"
        "            os.kill(os.getpid(), signal.SIGINT)\n"
        "            raise BrokenPipeError\n"
        "        return super().step(action)\n"
    )
    reader, writer = os.pipe()
    os.close(reader)
    arguments = command("train", write_config(experiment(env="fragile:Env")), "--output", "run")
    assert subprocess.run(arguments, stderr=writer, timeout=200).returncode == 130
    os.close(writer)
    assert len(headrace.load_replay("run")) == 300


@pytest.mark.slow
def test_commands_work_with_closed_streams_and_what_an_env_prints_lands_in_no_file():
    def without(streams, *arguments):
        line = ["sh", "-c", f'exec "$@" {streams}', "sh", *command(*arguments)]
        return subprocess.run(line, stdout=subprocess.PIPE, text=True, timeout=200)

    Path("loud.py").write_text(
        "import os, ledger\n"
        "class Loud(ledger.Constant):\n"
        "    def reset(self, **seed):\n"
        "        os.write(1, b'banner'), os.write(2, b'banner')\n"
        "        return super().reset(**seed)\n"
    )
    config = write_config(experiment(env="loud:Loud", steps=20))
    assert without("<&- >&- 2>&-", "train", config, "--output", "run").returncode == 0
    assert not any(b"banner" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    played = without("2>&-", "evaluate", "run", "--no-code", "--env", "loud:Loud", "--max-steps", 4, "--json")
    assert json.loads(played.stdout)["episode_returns"] == [4] * 10
    assert without("2>&-", "evaluate", "run", "--no-code").returncode == 2
