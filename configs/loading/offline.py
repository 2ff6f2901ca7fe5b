"""Reads the keys of a run that learns from logged data, and checks how they fit the rest of its experiment."""

from typing import TYPE_CHECKING

from headrace.configs import result_keys
from headrace.configs.diagnostics import Diagnostics, Origin, Origins, origin_of
from headrace.configs.loading.entries import DEFAULT_RANK, Entries, Entry, path_of
from headrace.configs.schema import inactive
from headrace.configs.schema.algorithms.offline import BCSettings
from headrace.configs.schema.common import Settings
from headrace.configs.schema.offline import GO_ONLINE, SAMPLER, OfflineKeys
from headrace.configs.schema.rules import Inactive

if TYPE_CHECKING:
    from headrace.configs.loading.options import Options


def rewrite(entries: Entries, has_env: bool) -> None:
    """If `input` names data, takes the env runners out of the entries, and has the run evaluate if it has an env."""
    mixture = [path for path in entries.by_path if path[0] == "input" and len(path) > 1]
    if mixture:
        origin = entries.origins[("input",)]
        entries.diagnostics.problem(origin, f"cannot be a mapping. {GO_ONLINE}")
        entries.by_path = {path: entry for path, entry in entries.by_path.items() if path not in mixture}
        entries.put("input", Entry(SAMPLER, origin, DEFAULT_RANK))  # so that it is not also reported as missing
    source = entries.get("input")
    if not source or not source.value or source.value in (SAMPLER, [SAMPLER]):
        return
    runners = entries.take("num_env_runners")
    if runners and runners.value:
        entries.diagnostics.notice(runners.origin, "has no effect in an offline run, which has no env runner.")
    if has_env:
        # `put` would give the key an origin, as if the user had set it.
        entries.by_path.setdefault(path_of("evaluation_interval"), Entry(1, source.origin, DEFAULT_RANK))
    elif (interval := entries.take("evaluation_interval")) and interval.value:
        message = "has no effect without an env. The held-out episodes are evaluated in every iteration."
        entries.diagnostics.notice(interval.origin, message)


def needs_env(settings_type: type[Settings] | None, settings: Settings | None) -> bool:
    """Returns whether a missing env is an error. `settings` is None if they are not valid."""
    if isinstance(settings, OfflineKeys):
        return settings.input == [SAMPLER] or bool(settings.demonstrations.source and not settings.input)
    return not (settings_type and issubclass(settings_type, OfflineKeys))


def counted_key(key: str, origin: Origin | None, settings: Settings | None, diagnostics: Diagnostics) -> str:
    """Returns the result key that a stop condition reads. In an offline run, RLlib's env steps are those trained on."""
    if key != result_keys.STEPS or not (settings and settings.is_offline):
        return key
    if origin:
        diagnostics.notice(origin, f"is read as {result_keys.TRAINED}, since an offline run makes no env steps.")
    return result_keys.TRAINED


def problem_with(key: str, settings: Settings) -> str | None:
    """Returns why a run will have no value for a result key, if the reason is that it is, or is not, offline."""
    if not settings.is_offline:
        return "will never have a value, since the run is not offline." if key in result_keys.OFFLINE_METRICS else None
    if key.startswith("env_runners/") or key in ("num_env_steps_per_s", "replay/ratio"):
        in_evaluation = f"evaluation/{key}"
        instead = in_evaluation if in_evaluation in result_keys.EVALUATION_METRICS else result_keys.UPDATES
        return f"will never have a value in an offline run, which has no env runner. Use {instead}."
    if key.startswith("evaluation/") and not settings.evaluators:
        return f"will never have a value without an env and an evaluation_interval. Use {result_keys.UPDATES}."
    if key == result_keys.HELD_OUT_TD_ERROR and isinstance(settings, BCSettings):
        return "will never have a value, since BC learns no Q-values."
    return None


def check_experiment(
    settings: Settings,
    options: "Options",
    stop: dict[str, float],
    has_env: bool,
    origins: Origins,
    diagnostics: Diagnostics,
) -> None:
    """Adds the problems and the notices that depend on what stands beside `config`."""
    if not isinstance(settings, OfflineKeys):
        return
    if not settings.input:
        is_meant_online = settings.demonstrations.source or (has_env and options.init_from)
        if isinstance(settings, BCSettings) or not is_meant_online:
            other_remedy = "" if isinstance(settings, BCSettings) else ", or sampler to learn in the env"
            problem = f"is missing, and {settings.run} learns from logged data. Give its path{other_remedy}."
            diagnostics.problem(origin_of(path_of("input"), origins), problem)
    if not settings.is_offline:
        return

    evaluation = settings.data_evaluation
    watched = {*stop, options.checkpoint_config.checkpoint_score_attribute}
    for key in (result_keys.HELD_OUT_TD_ERROR, result_keys.HELD_OUT_DISTANCE):
        if key in watched and not evaluation.held_out_fraction(has_env):
            origin = origin_of(path_of("data_evaluation.held_out"), origins)
            diagnostics.problem(origin, f"must be above 0 for the run to watch {key}.")
    if result_keys.FQE_RETURN in watched and not (evaluation.fqe_interval and evaluation.num_fqe_updates(has_env)):
        origin = origin_of(path_of("data_evaluation.fqe_interval"), origins)
        diagnostics.problem(
            origin, f"must be set, with fqe_updates above 0, for the run to watch {result_keys.FQE_RETURN}."
        )

    if has_env:
        rules = [Inactive("observation_space action_space", "beside env, which gives the spaces")]
    else:
        rules = [Inactive("env_config env_wrappers horizon info_metrics", "without an env")]
        if not settings.action_space:
            rules.append(Inactive("action_bound", "without an env or an action_space"))
    diagnostics.notices += inactive.notices(rules, settings, origins)
