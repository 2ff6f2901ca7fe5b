"""The pipeline of an offline run: a replay that is filled once, and a learner that nothing holds back."""

from contextlib import ExitStack

from headrace.actors.envs.factory import EnvFactory
from headrace.checkpoint.store import Checkpoint
from headrace.configs.networks.sizes import count_networks
from headrace.configs.schema.offline import OfflineKeys
from headrace.core.messages import RunStats, TrainRequest
from headrace.core.schedules import value_at
from headrace.errors import InputError
from headrace.run.interrupts import Interrupts
from headrace.run.offline.assessment import Assessment
from headrace.run.offline.loading import load
from headrace.run.pipeline.base import Snapshot
from headrace.run.pipeline.in_process import InProcessPipeline
from headrace.run.pipeline.plan import Plan
from headrace.run.preparation.demonstrations import Demonstrations
from headrace.run.preparation.offline_data import naming_the_input
from headrace.run.preparation.prepared import Prepared

DATA_CHECKSUM = "data_checksum"  # the key among a checkpoint's counts that identifies the data
# A block cannot be interrupted, so its updates are kept to this many products of a weight and a transition.
MAX_BLOCK_PRODUCTS = 1e10


class OfflinePipeline(InProcessPipeline):
    """Trains in the driver's process. The coordinator keeps the totals and the weights, but paces nothing."""

    healthy_runners = 0

    def __init__(self, prepared: Prepared, start: Checkpoint | None, interrupts: Interrupts) -> None:
        """Reads the data. Raises `InputError` if `start` continues a run that had other data, or none."""
        plan = prepared.plan
        settings = plan.settings
        assert isinstance(settings, OfflineKeys)
        assert prepared.data
        super().__init__(plan, prepared.env_factory, start, Demonstrations(), interrupts)
        self._plan = plan
        weights = max(1, count_networks(settings, plan.specs).weights)
        cost = 1 if plan.specs.action.discrete else settings.update_cost
        affordable = int(MAX_BLOCK_PRODUCTS / (cost * weights * settings.train_batch_size))
        self._block_updates = max(1, min(affordable, self.coordinator.limiter.max_block_updates))

        fqe_updates = settings.data_evaluation.num_fqe_updates(has_env=prepared.env_factory is not None)
        table = self.shard.table
        is_restored = table.size > 0
        with ExitStack() as on_error, naming_the_input(prepared.experiment):
            on_error.callback(self._envs.close)
            loaded = load(prepared.data, plan, None if is_restored else table, for_fqe=fqe_updates > 0)
            self._checksum = loaded.checksum
            if start and (start.manifest.updates or start.manifest.env_steps):  # that of `init_from` has neither
                self._check_same_data(start)
                if not is_restored:  # The sampler would otherwise repeat the run's first batches.
                    table.reseed([plan.replay.seed, start.manifest.updates])
            else:
                self.coordinator.record_demonstrations(loaded.obs_stats, in_replay=True)
            on_error.pop_all()
        self.assessment = Assessment(self.learner, plan, loaded, prepared.data.summary.mean_return, fqe_updates)

    def advance(self, until_steps: int | None) -> RunStats:
        """Trains on one block, which ends at the latest when the run has made `until_steps` updates."""
        done = self.learner.updates
        updates = self._block_updates if until_steps is None else min(self._block_updates, until_steps - done)
        if updates > 0:
            request = TrainRequest(
                block=None,
                updates=updates,
                env_steps=done,  # The schedules count updates.
                normaliser=self.policy_snapshot().normaliser,
                beta=float(value_at(done, self._plan.replay.beta)),
            )
            result = self.learner.train(self._client.sample_block(request))
            self._client.send_result(self._client.apply_priorities(result))
        return self.drain()

    def drain(self, hurry: bool = False) -> RunStats:
        """Returns the totals. No update is ever owed, and there is no warm-up."""
        stats = self.shard.add_to(self.coordinator.stats())
        stats.warm_up_end = 0
        stats.updates_since_warm_up = stats.updates
        stats.updates_owed = 0
        stats.updates_in_flight = 0
        return stats

    def snapshot(self, with_replay: bool, at_rest: bool) -> Snapshot:
        snapshot = super().snapshot(with_replay, at_rest)
        counts = snapshot.coordinator_state.counts
        counts[DATA_CHECKSUM] = self._checksum
        # A run that resumes this one online must not count these updates against its replay ratio.
        counts["limiter"]["warm_up_updates"] = self.learner.updates
        return snapshot

    def _open_envs(self, plan: Plan, env_factory: EnvFactory | None, envs: ExitStack) -> None:
        """Builds only the evaluator, and that only if the run has an env."""
        if env_factory:
            self._open_evaluator(plan, env_factory, envs)

    def _check_same_data(self, start: Checkpoint) -> None:
        saved = start.coordinator_state().counts.get(DATA_CHECKSUM)
        if saved == self._checksum:
            return
        if saved is None:
            problem = f"{start.path} is of a run that learned online, which an offline run cannot continue."
        else:
            problem = (
                f"gives other training episodes than {start.path} had. The files may have changed, or input_config, "
                "clip_rewards or data_evaluation.held_out."
            )
        raise InputError(f"{problem} To go on from its networks, name it as init_from in a new run.")
