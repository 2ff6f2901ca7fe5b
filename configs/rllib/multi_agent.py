"""Reads RLlib's multi-agent keys. Headrace has one policy for all agents, so they may describe nothing else."""

from collections.abc import Collection, Mapping
from typing import Any

from headrace.configs.diagnostics import Diagnostics, Origin

POLICY_KEYS = ("policies", "policy_graphs")


def check_policy_key(name: str, value: Any, origin: Origin, diagnostics: Diagnostics) -> bool:
    """Reports a key that asks for more than one shared policy, and returns whether the key was one about policies."""
    if name in POLICY_KEYS:
        if problem := _problem_with_policies(value):
            diagnostics.problem(origin, problem)
        return True
    if name == "policies_to_train" and isinstance(value, list | tuple | set) and not value:
        diagnostics.problem(origin, "is empty, but Headrace always trains its one policy. Remove the key.")
        return True
    return False


def _problem_with_policies(policies: Any) -> str | None:
    if not policies:
        return None
    if isinstance(policies, str) or not isinstance(policies, Collection):
        return f"must be a list or a mapping with one policy's id, not {policies!r}."
    if len(policies) > 1:
        names = ", ".join(sorted(map(str, policies)))
        return f"has {names}, but separate policies are not supported. All agents share one policy, so list one."
    (spec,) = policies.values() if isinstance(policies, Mapping) else [None]
    if _overrides_of(spec):
        return "gives the policy a config of its own. There is one policy, so set those keys in the main config."
    return None


def _overrides_of(spec: Any) -> Any:
    """Returns the config in RLlib's `PolicySpec`, or in its older tuple of a class, two spaces and a config."""
    if isinstance(spec, list | tuple):
        return spec[-1] if spec and isinstance(spec[-1], Mapping) else None
    return spec.get("config") if isinstance(spec, Mapping) else getattr(spec, "config", None)
