"""Tests runs whose output is in S3, against moto's server, with outages at each stage."""

import gc
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from ledger import assert_exact
from making import command, experiment, saved_rows, write_config
from s3_server import running_s3

import headrace
from headrace.buffer import ReplayBuffer
from headrace.core import outages, remote
from headrace.core.paths import to_path
from headrace.run.saving.output_check import output_problem
from headrace.run.stepwise import Algorithm
from headrace.tools.evaluate import evaluate
from headrace.tools.export import export
from headrace.tools.plot import plot

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]
STEPS = "num_env_steps_sampled_lifetime"
EVALUATED = {"evaluation_interval": 1, "evaluation_duration": 1}
_numbers = itertools.count()


def config(steps, keep=None, **keys):
    made = experiment(steps=steps, replay_buffer_config={"capacity": 2000}, **keys)
    return made | {"checkpoint_config": {"checkpoint_frequency": 1, "num_to_keep": keep}}


def forget_clients():
    import s3fs

    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def server():
    with running_s3() as running:
        running.make_bucket("bucket")
        forget_clients()
        yield running
        forget_clients()


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setenv(outages.TIMEOUT_VARIABLE, "30")
    monkeypatch.setattr(outages, "FIRST_DELAY_S", 0.001)
    server.faults_made = 0
    yield server
    server.fault = None


@pytest.fixture
def uri():
    return f"s3://bucket/{next(_numbers)}/run [a-z]*"


@pytest.fixture
def impatient(s3, monkeypatch):
    monkeypatch.setenv(outages.TIMEOUT_VARIABLE, "0.1")


@pytest.fixture(scope="module")
def two_iterations(server):
    headrace.train(config(400, **EVALUATED), output="s3://bucket/template")
    return server.objects("s3://bucket/template")


@pytest.fixture
def run(two_iterations, s3, uri):
    for key, data in two_iterations.items():
        s3.put(f"{uri}/{key}", data)
    return uri


def logged_steps(objects):
    return [json.loads(line)[STEPS] for line in objects["result.json"].splitlines()]


def folders(objects, inside=""):
    keys = [key.removeprefix(inside) for key in objects if key.startswith(inside)]
    return sorted({key.partition("/")[0] for key in keys if key.startswith("checkpoint_")})


def assert_whole(s3, uri, steps, stopped_at=0):
    """Checks that the run has each iteration once, every transition, and no part of a checkpoint."""
    s3.fault = None
    objects = s3.objects(uri)
    ends = {*range(200, stopped_at, 200), *range(stopped_at, steps, 200), steps} - {0}
    assert logged_steps(objects) == sorted(ends)
    assert all(f"{folder}/manifest.json" in objects for folder in folders(objects))
    rows = saved_rows(uri)
    assert len(rows.reward) == steps
    assert_exact(rows)
    return objects


def fail_each_request_once():
    """Returns a fault under which each method fails the first time for each key, in three ways by turns."""
    seen = set()
    kinds = itertools.cycle(["503", "drop", "500"])

    def fault(method, key):
        is_new = (method, key) not in seen
        seen.add((method, key))
        return next(kinds) if is_new else None

    return fault


@pytest.mark.parametrize("keys", [{}, EVALUATED], ids=["plain", "evaluated"])
def test_short_outages_at_every_stage_cost_nothing_and_brackets_do_not_stop_pruning(s3, uri, keys):
    neighbour = uri.replace("[a-z]*", "b")  # the URI matches it, if read as a pattern
    s3.put(f"{neighbour}/checkpoint_000001/manifest.json", b"another run's")
    s3.fault = fail_each_request_once()
    headrace.train(config(600, keep=1, **keys), output=uri)
    objects = assert_whole(s3, uri, 600)
    assert s3.faults_made > 20
    assert folders(objects) == ["checkpoint_000003"]
    assert len(folders(objects, "best/")) == bool(keys)
    assert len(s3.objects(neighbour)) == 1
    assert not list(Path().iterdir())


def test_a_resume_sets_a_damaged_checkpoint_aside_and_takes_no_outage_for_damage(s3, run):
    s3.put(f"{run}/checkpoint_000002/policy.safetensors", b"spoilt")
    s3.put(f"{run}/checkpoint_000002/", b"")  # the marker that a web console makes for a folder
    before = s3.objects(f"{run}/checkpoint_000002")
    del before[""]
    s3.fault = fail_each_request_once()
    headrace.train(config(600, **EVALUATED), output=run, resume=True)
    objects = assert_whole(s3, run, 600)
    assert s3.objects(f"{run}/set_aside/1/checkpoint_000002") == before
    assert folders(objects, "set_aside/1/") == ["checkpoint_000002"]
    assert logged_steps(s3.objects(f"{run}/set_aside/1")) == [400]


def test_the_tools_read_and_write_through_short_outages(s3, run, two_iterations):
    for key, data in two_iterations.items():
        Path("copy", key).parent.mkdir(parents=True, exist_ok=True)
        Path("copy", key).write_bytes(data)
    for tool in (lambda at: evaluate(at, 2, seed=0), lambda at: len(headrace.load_replay(at))):
        s3.fault = fail_each_request_once()
        assert tool(run) == tool("copy")
    s3.fault = fail_each_request_once()
    obs = np.zeros(saved_rows("copy").obs.shape[1:], np.float32)
    assert headrace.load_policy(f"{run}/best").act(obs) == headrace.load_policy("copy/best").act(obs)
    export(run, f"{run}/episodes[1].npz")
    plot([run], f"{run}/curve.svg")
    buffer = ReplayBuffer(1000)
    buffer.load(f"{run}/episodes[1].npz")
    assert len(buffer) == 400
    assert b"<svg" in s3.objects(run)["curve.svg"]


@pytest.mark.parametrize(
    ("method", "ending", "kind"),
    [
        ("PUT", "checkpoint_000003/learner.safetensors", "drop"),
        ("PUT", "checkpoint_000004/manifest.json", "503"),
        ("PUT", "best/checkpoint_000003/policy.safetensors", "500"),
        ("DELETE", "checkpoint_000001/policy.safetensors", "503"),
        ("PUT", "progress.csv", "denied"),
    ],
    ids=["checkpoint", "final checkpoint", "best policy", "pruning", "permission withdrawn"],
)
def test_a_long_outage_ends_the_run_with_its_state_on_disk_and_a_resume_uploads_that(
    s3, run, impatient, method, ending, kind, monkeypatch
):
    # With this, the evaluation of iteration 3 is the best so far.
    monkeypatch.setattr("headrace.run.saving.best.BestPolicy._score_to_beat", lambda *_: -np.inf)
    s3.fail_from(method, ending, kind, count=2 if kind == "denied" else 1)
    made = config(800, keep=2, **EVALUATED)
    with pytest.raises(headrace.RunError, match=r"still unavailable after 0.1 s|Access Denied|Forbidden") as caught:
        headrace.train(made, output=run, resume=True)
    (kept,) = Path("runs/unsent").absolute().iterdir()
    assert f"--resume continues from {kept}/checkpoint_" in str(caught.value)
    kept_log = (kept / "result.json").read_bytes()
    stopped_at = logged_steps({"result.json": kept_log})[-1]  # a failed upload may end the run within an iteration
    assert len(saved_rows(kept).reward) == stopped_at >= 600
    kept_best = [path.read_bytes() for path in kept.glob("best/*/policy.safetensors")]
    assert kept_best or "best" not in ending

    s3.fault = None
    monkeypatch.setattr("headrace.run.saving.best.BestPolicy._score_to_beat", lambda *_: np.inf)
    headrace.train(config(1000, keep=2, **EVALUATED), output=run, resume=True)
    objects = assert_whole(s3, run, 1000, stopped_at)
    assert objects["result.json"].startswith(kept_log)
    iterations = len(logged_steps(objects))
    assert folders(objects) == [f"checkpoint_{number:06}" for number in (iterations - 1, iterations)]
    assert not any(key.startswith("set_aside") for key in objects)
    assert all(objects[f"best/{folders(objects, 'best/')[-1]}/policy.safetensors"] == best for best in kept_best)
    assert not kept.exists()


def test_through_ray_short_outages_cost_nothing_and_a_long_one_leaves_the_replay_on_disk(
    shared_ray, s3, uri, monkeypatch
):
    keys = {"num_env_runners": 2, "replay_buffer_config": {"capacity": 20_000}, **EVALUATED}
    endless = config(10**6, keep=1)
    endless["config"] |= keys
    short = fail_each_request_once()

    def fault(method, key):
        if key.endswith("checkpoint_000003/learner.safetensors"):
            monkeypatch.setenv(outages.TIMEOUT_VARIABLE, "0.1")
            s3.fault = lambda *_: "503"
            return "503"
        return short(method, key)

    s3.fault = fault
    with pytest.raises(headrace.RunError, match="still unavailable"):
        headrace.train(endless, output=uri)
    (kept,) = Path("runs/unsent").iterdir()
    kept_steps = logged_steps({"result.json": (kept / "result.json").read_bytes()})
    kept_rows = saved_rows(kept)
    assert len(kept_rows.reward) >= 600
    assert_exact(kept_rows)

    s3.fault = None
    headrace.train(endless | {"stop": {STEPS: kept_steps[-1] + 400}}, output=uri, resume=True)
    assert logged_steps(s3.objects(uri))[: len(kept_steps)] == kept_steps
    rows = saved_rows(uri)
    assert len(rows.reward) > len(kept_rows.reward)
    assert_exact(rows)
    assert not kept.exists()


def test_a_program_that_ends_during_an_outage_leaves_its_state_on_disk(s3, uri, impatient):
    algorithm = Algorithm(experiment(steps=10**6), uri)
    algorithm.train()
    s3.fault = lambda *_: "503"
    del algorithm
    gc.collect()
    (kept,) = Path("runs/unsent").iterdir()
    assert len(saved_rows(kept).reward) == 200


def test_what_was_kept_is_not_uploaded_over_a_run_that_went_on_elsewhere(s3, run, impatient, monkeypatch):
    s3.fail_from("PUT", "learner.safetensors")
    with pytest.raises(headrace.RunError):
        headrace.train(config(600), output=run, resume=True)
    s3.fault = None
    Path("elsewhere").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("elsewhere")
        headrace.train(config(600), output=run, resume=True)
    before = s3.objects(run)
    headrace.train(config(600), output=run, resume=True)
    assert s3.objects(run) == before
    (renamed,) = Path("runs/unsent").glob("*-old-1")
    assert len(saved_rows(renamed).reward) == 600


def test_a_signal_cuts_the_wait_short_and_a_temporary_folder_stands_in_for_an_unwritable_one(
    s3, uri, monkeypatch, tmp_path
):
    monkeypatch.setattr(outages, "URGENT_TIMEOUT_S", 0.1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("runs").write_text("no folder can be made here")
    is_down = threading.Event()

    def fault(_, key):
        if key.endswith("learner.safetensors") and not is_down.is_set():
            is_down.set()
            os.kill(os.getpid(), signal.SIGTERM)
        return "503" if is_down.is_set() else None

    s3.fault = fault
    with pytest.raises(headrace.RunError, match="still unavailable after the signal"):
        headrace.train(config(10**6), output=uri)
    (kept,) = tmp_path.glob("headrace-unsent-*")
    assert len(saved_rows(kept).reward) >= 200


def test_a_long_outage_while_resuming_or_reading_changes_nothing(s3, run, impatient, two_iterations):
    for attempt in (lambda: headrace.train(config(600), output=run, resume=True), lambda: headrace.load_policy(run)):
        s3.fault = lambda _, key: "500" if key.endswith("checkpoint_000002/policy.safetensors") else None
        with pytest.raises(headrace.RunError, match=r"checkpoint_000002/policy.safetensors: the storage is still"):
            attempt()
    assert s3.objects(run) == two_iterations


@pytest.mark.parametrize("checkpoint", [1, 2])
def test_a_run_that_is_killed_while_it_writes_a_checkpoint_is_resumed(s3, uri, checkpoint):
    def kill(method, key):
        if method == "PUT" and key.endswith(f"checkpoint_00000{checkpoint}/manifest.json"):
            process.kill()
            return "drop"
        return None

    s3.fault = kill
    arguments = command("train", write_config(config(10**6)), "--output", uri, "--resume")
    with subprocess.Popen(arguments, env=os.environ | {"TMPDIR": os.getcwd()}) as process:
        assert process.wait(120) == -signal.SIGKILL
    s3.fault = None
    logged = logged_steps(s3.objects(uri))
    headrace.train(config(600), output=uri, resume=True)
    assert_whole(s3, uri, 600)
    assert logged_steps(s3.objects(f"{uri}/set_aside/1")) == logged[checkpoint - 1 :]


@pytest.mark.long
@pytest.mark.timeout(450)
def test_a_sweep_loses_no_trial_to_an_outage_and_its_resume_finds_the_finished_one(s3, uri, monkeypatch):
    monkeypatch.setenv(outages.TIMEOUT_VARIABLE, "2")
    swept = config(400, keep=1, seed={"grid_search": [1, 2]}, **EVALUATED)
    arguments = command("train", write_config(swept), "--output", uri, "--resume")
    s3.fault = lambda method, key: "503" if method == "PUT" and "seed=2/checkpoint_000002" in key else None
    failed = subprocess.run(arguments, capture_output=True, text=True, timeout=200)
    assert failed.returncode == 1, failed.stderr
    assert "1 of 2 trials failed" in failed.stderr
    first, second = sorted({key.partition("/")[0] for key in s3.objects(uri)} - {"summary.json"})
    finished = assert_whole(s3, f"{uri}/{first}", 400)

    resumed = subprocess.run(arguments, capture_output=True, text=True, timeout=200)
    assert resumed.returncode == 0, resumed.stderr
    assert "Uploading" in resumed.stderr
    assert assert_whole(s3, f"{uri}/{first}", 400)["result.json"] == finished["result.json"]
    assert folders(assert_whole(s3, f"{uri}/{second}", 400))[-1] == "checkpoint_000002"
    assert sum(setting["finished"] for setting in json.loads(s3.objects(uri)["summary.json"])) == 2


def test_logs_are_uploaded_between_checkpoints_and_training_does_not_wait_for_that(s3, uri, monkeypatch):
    monkeypatch.setattr("headrace.run.saving.result_logs.UPLOAD_EVERY_S", 0)
    algorithm = Algorithm(experiment(steps=10**6), uri)
    is_uploading = threading.Event()
    may_answer = threading.Event()

    def hold(method, key):
        if method == "PUT" and key.endswith("result.json"):
            is_uploading.set()
            may_answer.wait(30)

    s3.fault = hold
    algorithm.train()
    assert is_uploading.wait(30)
    algorithm.train()
    assert "result.json" not in s3.objects(uri)
    may_answer.set()
    algorithm.stop()
    assert_whole(s3, uri, 400)


def test_another_process_s_files_are_seen_at_once(s3, run):
    path = to_path(run)
    assert path / "later" not in path.iterdir()
    s3.put(f"{run}/later/file", b"new")
    assert path / "later" in path.iterdir()
    assert (path / "later/file").is_file()


def test_a_folder_of_another_tool_is_not_taken_for_an_unfinished_checkpoint(s3, uri):
    s3.put(f"{uri}/checkpoint_000001/algorithm_state.pkl", b"theirs")
    for resume in (False, True):
        with pytest.raises(headrace.InputError):
            headrace.train(config(200), output=uri, resume=resume)
    assert s3.objects(uri) == {"checkpoint_000001/algorithm_state.pkl": b"theirs"}


@pytest.mark.parametrize("name", ["a#b?c=1", "a%20b", "späť 'q' {x}"])
def test_a_name_is_taken_literally(s3, name):
    (to_path(f"s3://bucket/names/{name}") / "file").write_bytes(b"data")
    assert s3.objects(f"s3://bucket/names/{name}") == {"file": b"data"}
    assert to_path("file:///tmp/a#b?[c]%20d") == Path("/tmp/a#b?[c] d")


@pytest.mark.parametrize("output", ["s3://bucket-mistyped/run", "s3://bucket-mistyped"])
def test_a_mistyped_bucket_is_refused_and_not_created(s3, run, output):
    with pytest.raises(headrace.InputError, match="there is no bucket named bucket-mistyped"):
        headrace.train(config(200), output=output)
    with pytest.raises(headrace.InputError, match="there is no bucket named bucket-mistyped"):
        plot([run], f"{output}/curve.svg")
    assert list(s3.buckets()) == ["bucket"]


@pytest.mark.parametrize(("key", "message"), [(None, "Unable to locate credentials"), ("another", "Forbidden")])
def test_missing_or_wrong_credentials_are_named_without_a_wait(s3, uri, key, message, monkeypatch, request):
    request.addfinalizer(forget_clients)
    forget_clients()
    if key:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
    else:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(headrace.InputError, match=f"{message}. Check the URI, your credentials"):
        headrace.train(config(200), output=uri)
    assert s3.faults_made <= 1


def test_a_refused_connection_is_tried_again_until_the_deadline(s3, uri, impatient, monkeypatch, request):
    request.addfinalizer(forget_clients)
    forget_clients()
    monkeypatch.setenv(outages.TIMEOUT_VARIABLE, "1")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(headrace.RunError, match=r"still unavailable after 1 s .*Could not connect"):
            headrace.train(config(200), output=uri)


def test_an_upload_to_a_stalled_server_ends_at_the_deadline(s3, uri, impatient, monkeypatch):
    monkeypatch.setattr(remote, "UPLOAD_TIMEOUT_S", 0.2)
    file = to_path(uri) / "file"
    with s3.stalled(), pytest.raises(outages.StorageError, match=r"still unavailable after 0.1 s .*Timeout"):
        file.write_bytes(b"data")
    assert not s3.objects(uri)


def test_each_outage_is_reported_with_its_end_even_if_the_file_is_missing(s3, uri, caplog):
    folder = to_path(uri)
    answers = []
    s3.fault = lambda *_: answers.pop() if answers else None
    with caplog.at_level("INFO", logger="headrace"):
        for name in ("one", "two"):
            answers += 3 * ["503"]
            with pytest.raises(FileNotFoundError):
                (folder / name).read_bytes()
    assert caplog.text.count("the storage is unavailable") == caplog.text.count("the storage answers again") == 2


@pytest.mark.parametrize("output", ["s3:/bucket/run", Path("gs://bucket/run")])
def test_a_uri_that_lost_a_slash_is_not_taken_for_a_local_folder(output):
    with pytest.raises(headrace.InputError, match=r"Write it as (s3|gs)://bucket/run"):
        headrace.train(config(200), output=output)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("protocol", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs")])
def test_a_missing_client_names_its_extra(s3, protocol, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(headrace.InputError, match=rf"needs the {extra} extra. Run: pip install .*\[{extra}\]"):
        headrace.load_policy(f"{protocol}://bucket/run")


def test_a_timeout_that_is_no_number_is_refused(s3, uri, monkeypatch):
    monkeypatch.setenv(outages.TIMEOUT_VARIABLE, "5m")
    with pytest.raises(headrace.InputError, match="must be a number of seconds, not 5m"):
        to_path(uri)


def test_the_check_of_an_output_finds_what_a_run_would_and_leaves_nothing(s3, uri):
    assert output_problem(uri) is None
    assert output_problem("new/run") is None
    assert not s3.objects(uri)
    assert not list(Path().iterdir())
    assert "no bucket named other" in output_problem("s3://other/run")
    s3.fault = lambda method, _: "denied" if method == "PUT" else None
    assert "Access Denied" in output_problem(uri)
    Path("file").touch()
    assert "cannot be written" in output_problem("file/run")


def test_doctor_tries_the_output_that_it_is_given(s3):
    done = subprocess.run(command("doctor", "--output", "s3://other/run"), capture_output=True, text=True, timeout=200)
    assert done.returncode == 1
    assert "FAULT  output" in done.stdout
    assert "no bucket named other" in done.stdout


def test_results_load_from_the_store_with_what_has_been_uploaded_since(s3, run):
    assert headrace.load_results(run)[STEPS].tolist() == [200, 400]
    log = s3.objects(run)["result.json"]
    later = json.loads(log.splitlines()[-1]) | {STEPS: 600}
    s3.put(f"{run}/result.json", log + json.dumps(later).encode())
    assert headrace.load_results(run)[STEPS].tolist() == [200, 400, 600]
    with pytest.raises(headrace.InputError, match="is a folder of runs"):
        headrace.load_results(run.rpartition("/")[0])


def test_an_algorithm_is_built_from_a_checkpoint_in_the_store(run):
    assert headrace.configs.DQN.from_checkpoint(run).iteration == 2
