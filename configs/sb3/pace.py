"""Converts SB3's loop, which collects a rollout and then makes a burst of updates, into Headrace's steady rates."""

import math
from fractions import Fraction

from headrace.configs.sb3.arguments import DQNArguments, OffPolicyArguments, SACArguments, TD3Arguments
from headrace.configs.sb3.conversion import Conversion

_TARGET_PERIOD = "target_network_update_freq"


def convert_pace(arguments: OffPolicyArguments, config: Conversion) -> None:
    """Sets the replay ratio, and how the target networks follow the online ones."""
    rollout_steps = _rollout_steps(arguments)
    if arguments.gradient_steps == -1:
        updates_per_step = Fraction(1)
    elif rollout_steps:
        updates_per_step = Fraction(arguments.gradient_steps, rollout_steps)
    else:
        config.refuse(
            "train_freq",
            "a number of episodes is supported only with gradient_steps: -1, since otherwise the replay ratio would "
            "follow the episodes' length. Give a number of steps.",
        )
        return
    config.put("training_intensity", _rounded_down(arguments.batch_size * updates_per_step), "train_freq")

    if isinstance(arguments, DQNArguments):
        _convert_dqn_target(arguments, rollout_steps, config)
    elif isinstance(arguments, SACArguments):
        period = Fraction(arguments.target_update_interval)
        if rollout_steps:  # SB3 counts this interval anew in each burst, and always syncs on a burst's first update.
            burst = rollout_steps * updates_per_step
            period = burst / math.ceil(burst / period)
        _sync_every(period, arguments.tau, updates_per_step, "target_update_interval", config)
    else:  # SB3 moves the targets only when it updates the actor.
        delay = arguments.policy_delay if isinstance(arguments, TD3Arguments) else 1
        _sync_every(Fraction(delay), arguments.tau, updates_per_step, "policy_delay", config)


def _rollout_steps(arguments: OffPolicyArguments) -> int | None:
    """Returns the env steps between two bursts of updates, or None if that depends on the episodes."""
    count, unit = arguments.train_freq
    return count * arguments.n_envs if unit == "step" else None


def _convert_dqn_target(arguments: DQNArguments, rollout_steps: int | None, config: Conversion) -> None:
    """Sets DQN's target period, which is never shorter than a rollout.

    SB3 syncs the target while it collects, when the online network stands still. Several syncs within one rollout
    therefore amount to a single one with a larger `tau`.
    """
    period = max(arguments.target_update_interval // arguments.n_envs, 1) * arguments.n_envs
    tau = arguments.tau
    if rollout_steps is None:
        config.warn(
            "train_freq",
            f"the target network is updated every {period:,} env steps, but in SB3 at most once between two bursts of "
            "updates. The two differ if target_update_interval is shorter than these episodes.",
        )
    elif period < rollout_steps:
        tau = _compounded(tau, rollout_steps / period)
        period = rollout_steps
    config.put(_TARGET_PERIOD, period, "target_update_interval")
    config.put("tau", tau, "tau")


def _sync_every(updates: Fraction, tau: float, updates_per_step: Fraction, source: str, config: Conversion) -> None:
    """Has the targets move by `tau` once in so many updates.

    Headrace's period is a whole number of env steps. If none comes to that many updates, the targets move after every
    update, by a smaller `tau` that makes them follow just as fast.
    """
    steps = math.floor(updates / updates_per_step)
    if updates > 1 and math.ceil(steps * updates_per_step) == updates:
        config.put(_TARGET_PERIOD, steps, source)
        config.put("tau", tau, "tau")
        return
    config.put(_TARGET_PERIOD, 0, source)
    config.put("tau", _compounded(tau, float(1 / updates)), "tau")
    if updates > 1:
        config.warn(
            source,
            f"SB3 moves the target networks once in {float(updates):.3g} updates, which is no whole number of env "
            f"steps. Here they move after every update, with tau: {config.values['tau']:.3g}.",
        )


def _compounded(tau: float, times: float) -> float:
    """Returns the Polyak coefficient of one step that goes as far as so many steps of `tau`."""
    return tau if times == 1 else 1 - (1 - tau) ** times


def _rounded_down(ratio: Fraction) -> float:
    """Returns a float whose decimal digits do not exceed the ratio, since periods in updates are rounded up from it."""
    number = float(ratio)
    return number if Fraction(str(number)) <= ratio else math.nextafter(number, 0)
