"""Loads a run's demonstrations from their sources, checks them against the env, and divides them among the roles."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from headrace.actors.record_checks import clip_rewards
from headrace.buffer.episodes import Episodes
from headrace.checkpoint.store import Checkpoint
from headrace.configs.loading.experiment import Experiment
from headrace.core.running_stats import RunningMeanStd
from headrace.data import Dataset, Spaces, open_dataset
from headrace.errors import InputError
from headrace.run.pipeline.plan import Plan

_SOURCE_KEY = "demonstrations.source"

log = logging.getLogger("headrace")


class Demonstrations(NamedTuple):
    """Holds the demonstrations that a pipeline starts with. At most one of `prefill` and `share` is set."""

    prefill: Sequence[Episodes] = ()  # for each shard, the episodes to insert into the replay
    share: Episodes | None = None  # the episodes from which a fixed fraction of every batch is sampled
    obs_stats: RunningMeanStd | None = None  # their statistics, if the observation filter has yet to count them


def demonstrations_for(experiment: Experiment, plan: Plan, start: Checkpoint | None) -> Demonstrations:
    """Returns the demonstrations for a run that begins, or that resumes from `start`.

    A source that is in the checkpoint's replay already, or is counted in its filter, is not added again.
    """
    settings = plan.settings.demonstrations
    saved_settings = start.manifest.config["demonstrations"] if start else {}
    new_sources = [source for source in settings.source if source not in saved_settings.get("source", ())]
    replay_holds_saved_sources = start and start.manifest.replay and not saved_settings.get("share")
    sources = new_sources if replay_holds_saved_sources and not settings.share else settings.source
    demos = load_demonstrations(experiment, plan, sources)
    if not demos:
        return Demonstrations()

    obs_stats = None
    if plan.replay.filters_observations and new_sources:
        obs_stats = RunningMeanStd.of(demos.records, plan.specs)
    if settings.share:
        return Demonstrations(share=demos, obs_stats=obs_stats)
    return Demonstrations(prefill=demos.split(plan.replay.shares_of(demos.rows)), obs_stats=obs_stats)


def load_demonstrations(experiment: Experiment, plan: Plan, sources: Sequence[str]) -> Episodes | None:
    """Returns the episodes of all sources, checked and with their rewards clipped, or None if there is no source."""
    dataset = open_demonstrations(experiment, plan, sources)
    if dataset is None:
        return None
    with _naming_the_key(experiment):
        demos = dataset.load()
    clip_rewards(demos.records, plan.settings.clip_rewards)
    return demos._replace(records=plan.specs.with_blank_goals(demos.records))


def open_demonstrations(experiment: Experiment, plan: Plan, sources: Sequence[str]) -> Dataset | None:
    """Checks the sources against the env and the replay without keeping their episodes. Returns None for no source."""
    if not sources:
        return None
    settings = plan.settings.demonstrations
    with _naming_the_key(experiment):
        dataset = open_dataset(sources, settings, Spaces.of(plan.specs), experiment.directory, "demonstrations")
    capacity = plan.replay.layout.capacity
    if not settings.share and dataset.rows > capacity:
        remedy = "Raise replay_buffer_config.capacity, or set demonstrations.share."
        problem = f"{dataset.rows:,} transitions do not fit a replay of {capacity:,}. {remedy}"
        raise InputError(experiment.about(_SOURCE_KEY, problem))
    for note in dataset.summary.notes:
        log.warning(f"Notice: {experiment.about(_SOURCE_KEY, note)}")
    return dataset


@contextmanager
def _naming_the_key(experiment: Experiment) -> Iterator[None]:
    """Puts the config's file, line and key before the message of an error in the data."""
    try:
        yield
    except InputError as error:
        raise InputError(experiment.about(_SOURCE_KEY, str(error))) from None
