"""Tells a PettingZoo parallel env from the other kinds of multi-agent env, which are refused."""

from typing import Any

from headrace.actors.envs.lookup import EnvLookupError
from headrace.actors.envs.multi_agent import TURN_BASED
from headrace.actors.envs.unwrapping import attributes_of, layers_of

ParallelEnv = Any  # Any object with the interface of `pettingzoo.ParallelEnv`.

_TURN_BASED = f"{TURN_BASED} If its module has a parallel_env, name that."
_RLLIB_WRAPPER = "ParallelPettingZooEnv"


def is_multi_agent(env: Any) -> bool:
    """Returns whether the env has several agents, by the interface of PettingZoo or of RLlib."""
    is_pettingzoos = any(kind.__module__.startswith("pettingzoo.") for kind in type(env).__mro__)
    return is_pettingzoos or hasattr(env, "possible_agents") or hasattr(env, "get_agent_ids")


def without_rllib_wrapper(env: Any) -> Any:
    """Returns the PettingZoo env inside RLlib's `ParallelPettingZooEnv`, and any other env as it is.

    Raises `EnvLookupError` for a subclass that changes how the env is played, since that change would be lost.
    """
    wrapper_class = next((kind for kind in type(env).__mro__ if kind.__name__ == _RLLIB_WRAPPER), None)
    if wrapper_class is None:
        return env
    for method in ("reset", "step"):
        if getattr(type(env), method) is not getattr(wrapper_class, method):
            raise EnvLookupError(
                f"is a {_RLLIB_WRAPPER} with a {method}() of its own, and Headrace plays only the env inside it. "
                "Move that code into a wrapper of the parallel env."
            )
    return env.par_env


def check_is_parallel(env: Any) -> None:
    """Raises `EnvLookupError` unless this is a parallel env that lists its agents."""
    if not is_multi_agent(env):
        problem = f"turn a multi-agent env into a {type(env).__name__}, which is none."
        raise EnvLookupError(f"{problem} Convert it in a factory of your own.", "env_wrappers")
    # That wrapper takes an action from every agent, and uses only that of the one whose turn it is.
    hides_turns = any(type(layer).__name__ == "turn_based_aec_to_parallel_wrapper" for layer in layers_of(env))
    if hasattr(env, "agent_iter") or hides_turns:
        raise EnvLookupError(_TURN_BASED)
    if hasattr(env, "get_agent_ids"):
        if hasattr(attributes_of(env).get("env"), "agent_iter"):  # RLlib's `PettingZooEnv`
            raise EnvLookupError(_TURN_BASED)
        raise EnvLookupError(
            "is a MultiAgentEnv of RLlib, and of multi-agent envs Headrace trains only PettingZoo's parallel ones. "
            "Give it the interface of pettingzoo.ParallelEnv."
        )
    if not len(getattr(env, "possible_agents", ())):
        raise EnvLookupError("is a multi-agent env without possible_agents. List there every agent that may appear.")
    if not all(callable(getattr(env, name, None)) for name in ("observation_space", "action_space")):
        raise EnvLookupError(
            "is a multi-agent env, so it needs the methods observation_space(agent) and action_space(agent) of a "
            "PettingZoo parallel env."
        )
