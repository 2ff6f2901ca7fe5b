"""DDPG and TD3, which learn a deterministic actor mu by ascending a critic. Ape-X DDPG learns in the same way.

DDPG: Lillicrap et al., 2016, "Continuous control with deep reinforcement learning".
TD3: Fujimoto, van Hoof and Meger, 2018, "Addressing Function Approximation Error in Actor-Critic Methods".

    a'          = mu_target(s'), plus clipped Gaussian noise with `smooth_target_policy`
    y           = r + d min_i Q_target_i(s', a')            over a random subset with `num_target_critics`
    critic loss = sum_i mean(w (Q_i(s, a) - y)^2 / 2) + L2 penalty
    actor loss  = -mean(Q_1(s, mu(s))) + L2 penalty             once in `policy_delay` updates

A transition's priority is |Q_1(s, a) - y|. `losses.py` defines the symbols.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from headrace.configs.networks.shapes import with_model
from headrace.configs.schema.algorithms.ddpg import DDPGSettings, TD3Settings
from headrace.configs.schema.sections import NetworkSettings
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms import losses
from headrace.learner.algorithms.actor_critic import (
    PolicyWeights,
    adam_factory,
    critic_body,
    dropout_key,
    huber_threshold,
    policy_weights,
    target_subset,
    with_shared_encoder,
)
from headrace.learner.algorithms.base import Clock
from headrace.learner.algorithms.optimizer import LossOutput, OptimizerFactory, sync_target
from headrace.learner.networks.actor_critic import Actor, Critics
from headrace.learner.networks.encoders import Body, blank_observation
from headrace.learner.networks.initializers import LayerInit
from headrace.learner.networks.layers import ModuleFactory, Network, apply_network
from headrace.learner.types import Metrics, Observation, OptState, PRNGKey, Variables


class State(NamedTuple):
    """What learning changes. `*_moments` hold the optimisers' states. The field names are keys in checkpoints."""

    actor: Variables
    critics: Variables
    target_actor: Variables
    target_critics: Variables
    actor_moments: OptState
    critic_moments: OptState
    actor_loss: jax.Array  # from the actor's latest step, to report in the updates that skip the actor


class DDPG:
    """Deep deterministic policy gradient. It takes two parts:

    - `make_body` builds the torso of the actor and of each critic, as `Body` does.
    - `make_optimizer` builds each optimiser from its learning rate. The default is Adam.
    """

    Settings: Any = DDPGSettings  # Any, so that type checkers accept `class Settings(DDPG.Settings)`
    critics_field = "critics"

    def __init__(
        self,
        settings: DDPGSettings,
        specs: Specs,
        make_body: ModuleFactory = Body,
        *,
        make_optimizer: OptimizerFactory | None = None,
    ) -> None:
        self.settings = settings
        self.specs = specs
        actor_model, critic_model = _network_settings(settings)
        shared_encoder = critic_model if settings.model.share_encoder else None
        head_init = LayerInit.of(settings.model, "post_fcnet")
        self.actor = Network(
            Actor(specs, actor_model, specs.action.size, shared_encoder, make_body, settings.actor_obs_keys, head_init)
        )
        make_critic_body = critic_body(settings, make_body)
        self.critics = Network(
            Critics(specs, critic_model, settings.critic_count, 1, make_critic_body, settings.critic_obs_keys)
        )
        make_optimizer = make_optimizer or adam_factory(settings)
        self.actor_optimizer = make_optimizer(settings.actor_lr)
        self.critic_optimizer = make_optimizer(settings.critic_lr)

    def init(self, key: PRNGKey) -> State:
        actor_key, critic_key = jax.random.split(key)
        obs = blank_observation(self.specs, self.settings.frame_stack)
        critics = self.critics.init(critic_key, obs, jnp.zeros((1, self.specs.action.size)))
        critics = self.critic_optimizer.projected(critics)
        actor = self.actor_optimizer.projected(self.actor.init(actor_key, obs))
        actor = with_shared_encoder(actor, critics, self.settings)
        return State(
            actor=actor,
            critics=critics,
            target_actor=actor,
            target_critics=critics,
            actor_moments=self.actor_optimizer.init(actor),
            critic_moments=self.critic_optimizer.init(critics),
            actor_loss=jnp.float32(0),
        )

    def weights(self, state: State) -> PolicyWeights:
        return policy_weights(state.actor, state.critics, self.settings)

    def act(self, weights: PolicyWeights, obs: Observation, key: PRNGKey | None) -> jax.Array:
        """Returns the actor's actions. The env runner adds the exploration noise."""
        return jnp.tanh(self.actor(weights["actor"], obs))

    def update(self, state: State, batch: TrainBatch, key: PRNGKey, clock: Clock) -> tuple[State, jax.Array, Metrics]:
        """Takes a gradient step on the critics, then one on the actor if it is due, and then updates the targets."""
        settings = self.settings
        target_key, critic_key, actor_key = jax.random.split(key, 3)
        target_t = self.target(state.target_actor, state.target_critics, batch, target_key)

        def critic_loss_of(critics: Variables) -> LossOutput[jax.Array]:
            q_t, network_state = self.critics.train(critics, batch.obs, batch.action, key=critic_key)
            loss = losses.critic_loss(q_t[..., 0] - target_t, batch.weight, huber_threshold(settings))
            return loss + self.decay(critics), (network_state, q_t[0, :, 0])

        critics, critic_opt_state, critic_loss, first_q_t = self.critic_optimizer.minimise(
            critic_loss_of, state.critics, state.critic_moments, clock
        )

        def actor_loss_of(actor: Variables) -> LossOutput[None]:
            unsquashed, network_state = self.actor.train(actor, batch.obs, key=actor_key)
            return self.policy_loss(actor, critics, batch, jnp.tanh(unsquashed)), (network_state, None)

        def step_actor() -> tuple[Variables, OptState, jax.Array]:
            actor = with_shared_encoder(state.actor, critics, settings)
            actor, opt_state, loss, _ = self.actor_optimizer.minimise(actor_loss_of, actor, state.actor_moments, clock)
            return actor, opt_state, loss

        def skip_actor() -> tuple[Variables, OptState, jax.Array]:
            return state.actor, state.actor_moments, state.actor_loss

        if settings.policy_delay == 1:
            actor, actor_opt_state, actor_loss = step_actor()
        else:
            actor_is_due = clock.updates % settings.policy_delay == 0
            actor, actor_opt_state, actor_loss = jax.lax.cond(actor_is_due, step_actor, skip_actor)
        actor = with_shared_encoder(actor, critics, settings)

        targets = (state.target_actor, state.target_critics)
        target_actor, target_critics = sync_target(targets, (actor, critics), clock, settings)
        new_state = State(
            actor=actor,
            critics=critics,
            target_actor=target_actor,
            target_critics=target_critics,
            actor_moments=actor_opt_state,
            critic_moments=critic_opt_state,
            actor_loss=actor_loss,
        )
        metrics = {"critic_loss": critic_loss, "actor_loss": actor_loss, "q_mean": first_q_t.mean()}
        return new_state, jnp.abs(first_q_t - target_t), metrics

    def policy_loss(self, actor: Variables, critics: Variables, batch: TrainBatch, action_t: jax.Array) -> jax.Array:
        """Returns the actor's loss, where `action_t` holds its actions for the batch's observations."""
        mean_q_t = self.critics(critics, batch.obs, action_t)[0].mean()
        return losses.deterministic_actor_loss(mean_q_t, self.decay(actor))

    def priorities(self, weights: PolicyWeights, batch: TrainBatch) -> jax.Array:
        """Returns priorities with the online networks in both roles, since env runners hold no target networks."""
        first_q_t = self.critics(weights["critics"], batch.obs, batch.action)[0, :, 0]
        return jnp.abs(first_q_t - self.target(weights["actor"], weights["critics"], batch, None))

    def action_values(self, critics: Variables, obs: Observation, action: jax.Array) -> jax.Array:
        """Returns the lowest of the critics' Q-values, [batch]."""
        return self.critics(critics, obs, action)[..., 0].min(axis=0)

    def target(self, actor: Variables, critics: Variables, batch: TrainBatch, key: PRNGKey | None) -> jax.Array:
        """Returns each transition's target by these networks. Without a key, nothing in it is random."""
        inputs = (batch.next_obs, self.target_action(actor, batch, key))
        outputs_tp1, _ = apply_network(self.critics, critics, *inputs, training_key=dropout_key(self.settings, key))
        q_tp1 = target_subset(outputs_tp1[..., 0], self.settings, key)
        return losses.clipped_double_q_target(batch.reward, batch.discount, q_tp1)

    def target_action(self, actor: Variables, batch: TrainBatch, key: PRNGKey | None) -> jax.Array:
        """Returns the action from which each transition's target bootstraps."""
        settings = self.settings
        action_tp1 = jnp.tanh(self.actor(actor, batch.next_obs))
        if settings.smooth_target_policy and key is not None:
            noise = settings.target_noise * jax.random.normal(key, action_tp1.shape)
            noise = jnp.clip(noise, -settings.target_noise_clip, settings.target_noise_clip)
            action_tp1 = jnp.clip(action_tp1 + noise / settings.noise_half_range(self.specs), -1, 1)
        return action_tp1

    def decay(self, variables: Variables) -> jax.Array | float:
        """Returns the L2 penalty on a network's weights, which is 0 without `l2_reg`."""
        if not self.settings.l2_reg:
            return 0.0
        return losses.l2_penalty(variables["params"], self.settings.l2_reg)


class TD3(DDPG):
    """DDPG whose settings turn on twin critics, a delayed actor and target policy smoothing by default."""

    Settings = TD3Settings


def _network_settings(settings: DDPGSettings) -> tuple[NetworkSettings, NetworkSettings]:
    """Returns the layers of the actor and of a critic, from DDPG's flat config keys."""
    # The actor's layers go under `post_fcnet`, because `fcnet` is left out after convolutions. They still
    # take the initialisers of `fcnet`.
    actor = NetworkSettings(
        fcnet_hiddens=[],
        post_fcnet_hiddens=settings.actor_hiddens,
        post_fcnet_activation=settings.actor_hidden_activation,
    )
    critic = NetworkSettings(fcnet_hiddens=settings.critic_hiddens, fcnet_activation=settings.critic_hidden_activation)
    chosen = settings.model.initializers
    for_actor = chosen | {f"post_{target}": chosen.get(target) for target in ("fcnet_kernel", "fcnet_bias")}
    return with_model(actor, settings).model_copy(update={"initializers": for_actor}), with_model(critic, settings)
