"""FlashSAC: SAC with residual, normalised networks whose weights are projected, and with categorical critics.

From the authors' repository, Holiday-Robot/FlashSAC.

An update begins with the actor and the temperature, if they are due, and the critics then learn as in
`categorical_sac.py`. For its loss the actor runs on s and s' together, so that its statistics cover both.

    log std = -10 + 6 (1 + tanh(the actor's output))

Its repeated exploration noise is the env runners' work (`exploration_config.max_noise_repeat`).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from headrace.configs.schema.algorithms.categorical_sac import FlashSACSettings
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms.actor_critic import joined_batches
from headrace.learner.algorithms.base import Clock
from headrace.learner.algorithms.categorical_sac import LOG_STD_MIN, CategoricalSAC
from headrace.learner.algorithms.optimizer import OptimizerFactory
from headrace.learner.algorithms.sac import LOG_STD_MAX, State
from headrace.learner.networks.torsos import ResidualBody
from headrace.learner.types import Metrics, NetworkState, PRNGKey, Variables


class FlashSAC(CategoricalSAC):
    """Categorical SAC with residual torsos, whose normalisation layers are projected too."""

    Settings = FlashSACSettings
    settings: FlashSACSettings
    projects_norm_layers = True

    def __init__(
        self, settings: FlashSACSettings, specs: Specs, *, make_optimizer: OptimizerFactory | None = None
    ) -> None:
        make_body = partial(ResidualBody, momentum=settings.batch_norm_momentum, expansion=settings.block_expansion)
        super().__init__(settings, specs, make_body, make_optimizer=make_optimizer)

    def sample(self, policy: jax.Array, key: PRNGKey) -> tuple[jax.Array, jax.Array]:
        mean, unbounded = jnp.split(policy, 2, axis=-1)
        log_std = LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) / 2 * (1 + jnp.tanh(unbounded))
        return super().sample(jnp.concatenate([mean, log_std], axis=-1), key)

    def update(self, state: Any, batch: TrainBatch, key: PRNGKey, clock: Clock) -> tuple[State, jax.Array, Metrics]:
        key_t, key_tp1, critic_key, actor_key = jax.random.split(key, 4)

        def run_actor(actor: Variables) -> tuple[jax.Array, NetworkState]:
            policy, network_state = self.actor.train(actor, joined_batches(batch.obs, batch.next_obs), key=actor_key)
            return policy[: len(batch.reward)], network_state

        step_policy = partial(self.step_policy, run_actor, state, batch.obs, key_t, clock)
        state, policy_metrics = self.if_policy_is_due(step_policy, lambda: state, clock)
        state, priorities, metrics = self.improve_critics(state, batch, key_tp1, critic_key, clock)
        return state, priorities, policy_metrics | metrics
