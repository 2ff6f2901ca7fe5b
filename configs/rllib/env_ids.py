"""Maps the env ids that Gymnasium has retired to the ids that replace them."""

import re
from typing import Any, NamedTuple

_MUJOCO = (
    "Ant|HalfCheetah|Hopper|Humanoid|HumanoidStandup|InvertedDoublePendulum|InvertedPendulum|Reacher|Swimmer|Walker2d"
)
# Each regular expression for retired ids maps to the current id.
_SUCCESSORS = {
    "(Pendulum|Acrobot|Blackjack|CliffWalking|FrozenLake|FrozenLake8x8)-v0": r"\1-v1",
    "(LunarLander|LunarLanderContinuous|BipedalWalker|BipedalWalkerHardcore)-v2": r"\1-v3",
    "(CarRacing)-v[012]": r"\1-v3",
    "(Taxi)-v[23]": r"\1-v4",
    f"({_MUJOCO})-v[23]": r"\1-v4",
    "(Pusher)-v2": r"\1-v5",
    "(Fetch(?:Reach|Push|Slide|PickAndPlace)(?:Dense)?)-v[123]": r"\1-v4",
}


class Successor(NamedTuple):
    """The id that replaces a retired one, the arguments that make it the same env, and a notice for the user."""

    env: str
    env_config: dict[str, Any]
    notice: str


def successor_of(env: str) -> Successor | None:
    """Returns what replaces a retired env id, or None for any other id."""
    for pattern, replacement in _SUCCESSORS.items():
        if match := re.fullmatch(pattern, env):
            new = match.expand(replacement)
            return Successor(new, {}, f"{env} is retired, so {new} is used instead. Scores may differ.")
    if match := re.fullmatch(r"(?:ale_py:)?([A-Za-z0-9]+)Deterministic-v([04])", env):
        game, version = match.groups()
        new = f"ALE/{game}-v5"
        config = {
            "frameskip": 3 if game == "SpaceInvaders" else 4,
            "repeat_action_probability": 0.25 if version == "0" else 0.0,
        }
        return Successor(new, config, f"{env} is retired, so {new} with {config} is used instead.")
    if match := re.fullmatch(r"(.+)-ram((?:NoFrameskip)?-v[045])", env):
        new = match[1] + match[2]
        return Successor(new, {"obs_type": "ram"}, f"{env} is retired, so {new} with obs_type: ram is used instead.")
    return None
