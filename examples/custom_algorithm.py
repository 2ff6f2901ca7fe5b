"""An algorithm of your own: TD3 with an ensemble of critics, and a pull towards the actions that it stored.

It has its own config keys and an extra stored field. Runners, replay, checkpoints, evaluation and export come with it.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

import headrace
from headrace import algorithms as parts


class State(NamedTuple):
    actor: Any
    critics: Any
    targets: Any  # of both
    actor_moments: Any
    critic_moments: Any


class EnsembleTD3:
    class Settings(parts.TD3.Settings):  # TD3's keys and defaults, and these
        ensemble_size: int = 3
        anchor: float = 0.01  # the weight of the pull

    extra_fields: ClassVar = {"intended": (1,)}  # stored with each step: the action before exploration's noise

    def __init__(self, settings: Settings, specs: parts.Specs) -> None:
        self.settings, self.specs = settings, specs
        policy, q = (
            parts.NetworkSettings(fcnet_hiddens=each) for each in (settings.actor_hiddens, settings.critic_hiddens)
        )
        self.actor = parts.Network(parts.Actor(specs, policy, specs.action.size, obs_keys=settings.actor_obs_keys))
        self.critics = parts.Network(parts.Critics(specs, q, settings.ensemble_size, obs_keys=settings.critic_obs_keys))
        self.actor_optimizer = parts.Adam(settings.actor_lr, 1e-7, settings)
        self.critic_optimizer = parts.Adam(settings.critic_lr, 1e-7, settings)

    def init(self, key: jax.Array) -> State:
        actor_key, critic_key = jax.random.split(key)
        obs = parts.blank_observation(self.specs, self.settings.frame_stack)
        actor = self.actor.init(actor_key, obs)
        critics = self.critics.init(critic_key, obs, jnp.zeros((1, self.specs.action.size)))
        return State(
            actor, critics, (actor, critics), self.actor_optimizer.init(actor), self.critic_optimizer.init(critics)
        )

    def weights(self, state: State) -> Any:
        return state.actor

    def act(self, weights: Any, obs: Any, key: jax.Array | None) -> jax.Array:
        return jnp.tanh(self.actor(weights, obs))  # the runner adds exploration_config's noise

    def annotate(self, weights: Any, obs: Any, action: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
        return {"intended": self.act(weights, obs, None)}

    def update(self, state: State, batch: parts.TrainBatch, key: jax.Array, clock: parts.Clock) -> Any:
        settings, (target_actor, target_critics) = self.settings, state.targets
        noise_key, pair_key = jax.random.split(key)
        noise = settings.target_noise * jax.random.normal(noise_key, batch.action.shape)
        noise = jnp.clip(noise, -settings.target_noise_clip, settings.target_noise_clip)
        noise /= settings.noise_half_range(self.specs)
        action_tp1 = jnp.clip(self.act(target_actor, batch.next_obs, None) + noise, -1, 1)
        pair = jax.random.choice(pair_key, settings.ensemble_size, (2,), replace=False)
        q_tp1 = self.critics(target_critics, batch.next_obs, action_tp1)[pair, :, 0].min(axis=0)
        target_t = batch.reward + batch.discount * q_tp1

        def critic_loss_of(critics: Any) -> Any:
            errors = self.critics(critics, batch.obs, batch.action)[..., 0] - target_t
            return jnp.mean(batch.weight * errors**2), ({}, jnp.abs(errors).mean(axis=0))

        critics, critic_moments, loss, priorities = self.critic_optimizer.minimise(
            critic_loss_of, state.critics, state.critic_moments, clock
        )

        def actor_loss_of(actor: Any) -> Any:
            action_t = self.act(actor, batch.obs, None)
            drift = jnp.mean((action_t - batch.extras["intended"]) ** 2)
            return settings.anchor * drift - self.critics(critics, batch.obs, action_t).mean(), ({}, None)

        actor, actor_moments = jax.lax.cond(
            clock.updates % settings.policy_delay == 0,
            lambda: self.actor_optimizer.minimise(actor_loss_of, state.actor, state.actor_moments, clock)[:2],
            lambda: (state.actor, state.actor_moments),
        )
        targets = parts.sync_target(state.targets, (actor, critics), clock, settings)
        return State(actor, critics, targets, actor_moments, critic_moments), priorities, {"critic_loss": loss}


CONFIG = {
    "env": "Pendulum-v1",
    "run": "custom_algorithm:EnsembleTD3",
    "stop": {"env_runners/episode_return_mean": -300, "num_env_steps_sampled_lifetime": 30_000},
    "config": {
        "seed": 0,
        "ensemble_size": 3,
        "num_envs_per_env_runner": 4,
        "training_intensity": 100,
        "actor_hiddens": [64, 64],
        "critic_hiddens": [64, 64],
        "n_step": 3,
        "gamma": 0.98,
        "num_steps_sampled_before_learning_starts": 1000,
        "exploration_config": {"random_timesteps": 1000, "stddev": 0.2},
        "replay_buffer_config": {"capacity": 30_000},
        "metrics_num_episodes_for_smoothing": 12,
    },
}

if __name__ == "__main__":
    print(f"return: {headrace.train(CONFIG).metrics['env_runners']['episode_return_mean']:.0f}")
