"""Defines a run that has passed the preflight checks, and adjusts it to the checkpoint that it resumes from."""

from dataclasses import dataclass, replace
from typing import Any

from headrace.actors.envs.factory import EnvFactory
from headrace.checkpoint import exact_values
from headrace.checkpoint.store import Checkpoint
from headrace.cluster import ray_files
from headrace.configs import result_keys
from headrace.configs.loading.experiment import Experiment
from headrace.configs.networks.sizes import LearnerSize
from headrace.configs.schema.common import Settings
from headrace.core.specs import Specs
from headrace.data import Dataset, Summary
from headrace.run.pipeline.plan import Plan, make_plan
from headrace.run.saving import kept_networks

STORE_MARGIN_BYTES = 1 << 30  # for weights, and for chunks that a checkpoint still holds


@dataclass(frozen=True)
class OfflineData:
    """Holds an offline run's checked data. The episodes themselves are read when the run starts."""

    training: Dataset
    held_out: Dataset | None
    summary: Summary  # of both together


@dataclass(frozen=True)
class Prepared:
    """Holds all that is needed to start a run: its config, a way to build its env, and the plan of its roles."""

    experiment: Experiment
    env_factory: EnvFactory | None  # None only in an offline run without an env
    plan: Plan
    traced_size: LearnerSize | None = None  # measured only for a learner that runs the user's code
    data: OfflineData | None = None  # only in an offline run

    @property
    def store_bytes(self) -> int:
        """The size to give Ray's object store.

        Only the part that is written takes memory. So where there is room, it allows for episodes of a single step.
        """
        worst_case = sum(layout.chunks_bytes(starts_per_row=1) for layout in self.plan.replay.layouts)
        wanted = worst_case + self.plan.bytes_in_flight + STORE_MARGIN_BYTES
        return ray_files.store_size(self.plan.store_bytes_needed, wanted)

    def plan_for(self, settings: Settings, specs: Specs, default_seed: int) -> Plan:
        """Returns the plan that this run would have with these settings and specs."""
        capacity = self.data.training.rows if self.data else None
        return make_plan(settings, specs, self.experiment.stop, default_seed, capacity)

    def with_settings(self, **changes: Any) -> "Prepared":
        """Returns a copy with these settings changed. The changes are not validated."""
        settings = self.experiment.settings.model_copy(update=changes)
        return replace(
            self,
            experiment=replace(self.experiment, settings=settings),
            plan=self.plan_for(settings, self.plan.specs, self.plan.seed),
            env_factory=self.env_factory and self.env_factory.with_settings(settings),
        )

    def as_trained(self, start: Checkpoint | None) -> "Prepared":
        """Returns a copy with the checkpoint's image axes, layers and typed arguments, where the config lacks them."""
        if not start or start.specs != self.plan.specs:
            return self
        manifest = start.manifest
        typed_arguments = exact_values.recover_types(self.plan.settings, manifest.exact_values, manifest.config)
        adjusted = self.with_settings(**typed_arguments)
        if manifest.has_legacy_networks:
            sections = kept_networks.sections_as_trained(adjusted.plan.settings, manifest.config)
            adjusted = adjusted.with_settings(**sections)
        specs = replace(start.specs, agents=self.plan.specs.agents)  # The team may have another size now.
        plan = self.plan_for(adjusted.plan.settings, specs, self.plan.seed)
        return replace(adjusted, plan=plan)

    def continuing(self, start: Checkpoint | None) -> "Prepared":
        """Returns the run as it resumes from a checkpoint: `as_trained`, with the checkpoint's seed and env step."""
        if not start:
            return self
        adjusted = self.as_trained(start)
        plan = self.plan_for(adjusted.plan.settings, adjusted.plan.specs, start.manifest.seed)
        return replace(adjusted, plan=replace(plan, first_step=result_keys.steps_of(start.manifest.result)))
