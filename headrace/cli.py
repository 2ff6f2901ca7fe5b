"""Defines the command line. Heavy modules are imported inside the commands, so that `--help` is quick."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Annotated, Any

import typer

from headrace.core.streams import open_missing_streams
from headrace.errors import InputError, RunError

app = typer.Typer(
    help="Fast, exact, distributed off-policy reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Config = Annotated[
    str | None,
    typer.Argument(
        metavar="[CONFIG]",
        help="A YAML, JSON or Python file, an RL Zoo file, or a name from `headrace list`. Without one, the settings "
        "are chosen for --env.",
    ),
]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a config key, such as gamma=0.9. May be repeated."),
]
Stops = Annotated[
    list[str] | None,
    typer.Option("--stop", metavar="KEY=VALUE", help="Stop when a result key reaches this value. May be repeated."),
]
Env = Annotated[
    str | None,
    typer.Option(
        metavar="ID",
        help="The env, as a Gymnasium id or module:Name. It replaces a file's, and picks an RL Zoo file's entry.",
    ),
]
Run = Annotated[
    str | None, typer.Option(metavar="ALGORITHM", help="Use this algorithm, such as DQN or SAC, instead of the file's.")
]
Saved = Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or one of its checkpoints.")]
NoCode = Annotated[
    bool,
    typer.Option("--no-code", help="Do not import the modules that the checkpoint names. For untrusted checkpoints."),
]
OwnAlgorithm = Annotated[
    str | None,
    typer.Option("--run", metavar="MODULE:NAME", help="Your own algorithm, if the checkpoint cannot name it."),
]
OwnCode = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Other code that the checkpoint cannot name, such as model.custom_model=module:Name. May be repeated.",
    ),
]
Name = Annotated[
    str | None,
    typer.Option("--experiment", metavar="NAME", help="Use only this experiment, or this entry of an RL Zoo file."),
]


@app.command()
def train(
    config: Config = None,
    output: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The run directory, as a path or a URI. Default: a new one in runs/."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue from the newest checkpoint in --output, if there is one.")
    ] = False,
    address: Annotated[
        str | None, typer.Option(metavar="ADDR", help="Join this Ray cluster: auto, or its head's HOST:PORT.")
    ] = None,
    profile: Annotated[
        bool,
        typer.Option("--profile", help="Write trace.json, a timeline of the env runners, the replay and the learner."),
    ] = False,
    sets: Sets = None,
    stops: Stops = None,
    env: Env = None,
    run: Run = None,
    name: Name = None,
) -> None:
    """Train until a stop condition is met, then write a checkpoint."""
    from headrace.run.interrupts import Interrupts

    with Interrupts() as interrupts:
        from headrace.configs.loading.trials import Overrides
        from headrace.run.launch import launch

        sets = list(sets or ())
        if profile:
            sets.append("profile=true")
        overrides = Overrides(sets=sets, stops=stops or (), env=env, run=run, experiment=name)
        launch(config, output, resume, address, overrides, interrupts, owns_process=True)


@app.command()
def check(
    config: Config = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_yaml: Annotated[
        bool, typer.Option("--yaml", help="Print a short config file that runs the same, to save and edit.")
    ] = False,
    no_env: Annotated[
        bool, typer.Option("--no-env", help="Check the config alone: import none of your code, and build no env.")
    ] = False,
    sets: Sets = None,
    stops: Stops = None,
    env: Env = None,
    run: Run = None,
    name: Name = None,
) -> None:
    """Check a config and show what it will do, without training."""
    from headrace.configs.loading.trials import Overrides, load_experiments
    from headrace.run.gpu_use import keep_jax_on_cpu
    from headrace.run.preparation.check import as_text, describe_all, keeping_simulators_if
    from headrace.run.preparation.loading import load_trials

    if as_json and as_yaml:
        raise InputError("--json and --yaml each choose what is printed. Give one of them.")
    if not no_env:
        keep_jax_on_cpu()
    overrides = Overrides(
        sets=sets or (), stops=stops or (), env=env, run=run, experiment=name, imports_code=not no_env
    )
    with _stdout_to_stderr(), keeping_simulators_if(with_env=not no_env):
        experiments = load_experiments(config, overrides) if no_env else load_trials(config, overrides)
        trials = describe_all(experiments, with_env=not no_env)
    for notice in dict.fromkeys(notice for trial in trials for notice in trial["notices"]):
        _print_to_stderr(f"Notice: {notice}")
    if as_yaml:
        from headrace.configs.loading import short_form

        print(short_form.as_yaml(experiments), end="")
    else:
        print(json.dumps(trials, indent=2) if as_json else "\n\n".join(map(as_text, trials)))


@app.command()
def evaluate(
    run: Saved,
    episodes: Annotated[int, typer.Option(min=1, metavar="N", help="The number of episodes to run.")] = 10,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, metavar="N", help="The seed for the env.")] = 0,
    env: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Use this env, a Gymnasium id or module:Name, instead of the run's."),
    ] = None,
    video: Annotated[
        str | None, typer.Option(metavar="FILE", help="Record the episodes in an .mp4, .webm or .gif file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    max_steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Truncate each episode after N steps. Default: 100,000 if the env has no time limit.",
        ),
    ] = None,
    no_code: NoCode = False,
    env_config: Annotated[
        str | None,
        typer.Option(
            metavar="MAPPING",
            help="Give the env this config, in YAML or JSON, and '{}' for none. Default: the run's env_config, with "
            "its evaluation_config.env_config applied.",
        ),
    ] = None,
    algorithm: OwnAlgorithm = None,
    sets: OwnCode = None,
) -> None:
    """Run a saved policy greedily, and report its unclipped returns."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    own_config = None if env_config is None else _parse_mapping("--env-config", env_config)
    from headrace.run.reporting.progress_line import success_rate
    from headrace.tools.evaluate import evaluate as evaluate_run

    with _stdout_to_stderr():
        result = evaluate_run(
            run,
            episodes,
            seed,
            env,
            video,
            max_steps,
            trust_code=not no_code,
            progress=_print_to_stderr,
            env_config=own_config,
            **_supplied_code(algorithm, sets, also="env_wrappers"),
        )
    returns = result["episode_returns"]
    spread = f"in {episodes} episodes, from {min(returns):g} to {max(returns):g}"
    if (rate := success_rate(result["custom_metrics"])) is not None:
        spread += f"; {rate:.0%} success"
    if "cut_episodes" in result:
        spread += f"; {len(result['cut_episodes'])} cut at the step limit"
    print(json.dumps(result) if as_json else f"Mean return {result['episode_return_mean']:.2f} {spread}.")


@app.command()
def export(
    run: Saved,
    output: Annotated[str, typer.Option(metavar="FILE", help="FILE.onnx for the policy, FILE.npz for the replay.")],
    no_code: NoCode = False,
    algorithm: OwnAlgorithm = None,
    sets: OwnCode = None,
) -> None:
    """Write a run's policy as an ONNX model, or its replay as arrays."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    from headrace.tools.export import export as export_run

    with _stdout_to_stderr():
        summary = export_run(run, output, trust_code=not no_code, **_supplied_code(algorithm, sets))
    print(f"{output}: {summary}")


@app.command()
def plot(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run directories, or the directory of a sweep.")],
    output: Annotated[str, typer.Option(metavar="FILE", help="The .png, .svg or .pdf file to write.")],
    metric: Annotated[
        str, typer.Option(metavar="KEY", help="The result key to plot.")
    ] = "env_runners/episode_return_mean",
) -> None:
    """Plot the return against env steps and against time. Runs that differ only in their seed are grouped."""
    from headrace.tools.plot import plot as plot_runs

    plot_runs(runs, output, metric)


@app.command()
def doctor(
    output: Annotated[
        str | None, typer.Option("--output", help="Also check that runs can be written to this directory or URI.")
    ] = None,
) -> None:
    """Check this machine and this installation. Exits with 1 if there is a fault."""
    from headrace.tools.doctor import diagnostics, extras

    has_fault = False
    for finding in diagnostics(output):
        print(finding, flush=True)  # the next check may wait for minutes
        has_fault |= finding.is_fault
    print(*extras(), sep="\n")
    raise typer.Exit(1 if has_fault else 0)


@app.command("list")
def list_configs() -> None:
    """List the configs that come with Headrace."""
    from headrace.configs.loading.files import shipped_configs

    configs = shipped_configs()
    width = max(map(len, configs))
    for name, path in configs.items():
        summary = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<{width}}  {summary}")


def main() -> None:
    """Runs a command. It exits with 2 for bad input, and with 1 for a run that has failed."""
    open_missing_streams()
    try:
        app(prog_name="headrace")
    except (InputError, RunError) as error:
        _print_to_stderr(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        try:
            sys.stderr.flush()
        except OSError:  # Python's own last flush would fail too, and would replace our exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _parse_mapping(option: str, text: str) -> dict[Any, Any]:
    """Reads an option's value as a mapping in YAML or JSON."""
    from headrace.configs.loading.files import parse

    mapping = parse(text, option).data
    if not isinstance(mapping, dict):
        raise InputError(f"{option} {text}: must be a mapping, such as '{{size: 5}}', or '{{}}' for an empty one.")
    return mapping


def _supplied_code(algorithm: str | None, sets: list[str] | None, also: str | None = None) -> dict[str, Any]:
    """Returns `--run` and `--set` as keywords for loading a policy. `also` is a key beyond the networks' own."""
    from headrace.configs.loading.trials import parse_pairs
    from headrace.core.nested import unflatten

    values = dict(parse_pairs("--set", sets or ()))
    for key in values:
        if key != also and key.partition(".")[2] not in ("custom_model", "custom_model_config"):
            raise InputError(f"--set {key}: is no key that names a saved policy's code, such as model.custom_model.")
    return unflatten(values, ".") | ({"algorithm": algorithm} if algorithm else {})


def _print_to_stderr(message: str) -> None:
    """Prints to stderr, if anything still reads it."""
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Sends whatever the block prints to stderr, so that stdout holds only the command's own output.

    Envs print banners, and some do so from C, so the file descriptor is redirected too.
    """
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        import ctypes

        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
