"""Gradient steps, and updates of target networks."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax

from headrace.configs.schema.common import Settings
from headrace.core.schedules import Schedule
from headrace.learner.algorithms.base import Clock
from headrace.learner.types import NetworkState, OptState, Params, PyTree, Variables

ADAM_BETA2 = 0.999

Aux = TypeVar("Aux")

# What a function that is minimised returns: the loss, the network's new state, and anything else that its caller wants.
LossOutput: TypeAlias = tuple[jax.Array, tuple[NetworkState, Aux]]


class Optimizer:
    """Clips gradients as the config says, passes them through an optax transformation, and takes a step.

    The transformation gives only the direction, as `optax.scale_by_adam()` does. The learning rate is applied here,
    because its schedule follows env steps, which optax does not know.
    """

    def __init__(self, direction: optax.GradientTransformation, rate: float | Schedule, settings: Settings) -> None:
        self._direction = direction
        self._schedule = rate if isinstance(rate, list) else [(0, rate)]
        self._clip = _gradient_clipping(settings)

    def init(self, variables: Variables) -> OptState:
        """Returns the optimiser's initial state for a network with these variables."""
        return self._direction.init(variables["params"])

    def project(self, params: Params) -> Params:
        """Returns the nearest weights that are allowed. All are, unless a subclass constrains them."""
        return params

    def projected(self, variables: Variables) -> Variables:
        """Returns a network's first variables with their weights projected, as they will be after every step."""
        return variables | {"params": self.project(variables["params"])}

    def minimise(
        self, loss_of: Callable[[Variables], LossOutput[Aux]], variables: Variables, moments: OptState, clock: Clock
    ) -> tuple[Variables, OptState, jax.Array, Aux]:
        """Takes one gradient step on `loss_of(variables)`, which returns `loss, (the network's new state, aux)`.

        `moments` is the optimiser's state. Returns the new variables, the optimiser's new state, the loss and `aux`.
        """

        def loss_of_params(params: Params) -> LossOutput[Aux]:
            return loss_of(variables | {"params": params})

        params = variables["params"]
        (loss, (network_state, aux)), grads = jax.value_and_grad(loss_of_params, has_aux=True)(params)
        rate = self._learning_rate(clock)
        grads, _ = self._clip.update(grads, optax.EmptyState())
        direction, opt_state = self._direction.update(grads, moments, params)
        params = jax.tree.map(lambda value, change: value - rate * change, params, direction)
        return variables | network_state | {"params": self.project(params)}, opt_state, loss, aux

    def _learning_rate(self, clock: Clock) -> jax.Array | float:
        env_steps, rates = zip(*self._schedule, strict=True)
        if len(rates) == 1:
            return rates[0]
        return jnp.interp(clock.env_steps, *jnp.array([env_steps, rates], float))


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with the config's gradient clipping and a constant or scheduled learning rate."""

    def __init__(self, rate: float | Schedule, eps: float, settings: Settings, beta1: float = 0.9) -> None:
        super().__init__(_scale_by_adam(beta1, eps), rate, settings)


# Builds one network's optimiser from its learning rate.
OptimizerFactory: TypeAlias = Callable[[float | Schedule], Optimizer]


def sync_target(target: PyTree, online: PyTree, clock: Clock, settings: Settings) -> PyTree:
    """Returns tau * online + (1 - tau) * target if a target update is due, and otherwise `target` as it is.

    Integer arrays, such as counters, cannot be averaged and are copied.
    """
    tau = settings.tau
    period = settings.updates_per_target_sync

    def average(new: jax.Array, old: jax.Array) -> jax.Array:
        if tau < 1 and jnp.issubdtype(new.dtype, jnp.floating):
            return tau * new + (1 - tau) * old
        return new

    def updated_target() -> PyTree:
        return jax.tree.map(average, online, target)

    if period == 1:
        return updated_target()
    return jax.lax.cond(clock.updates % period == 0, updated_target, lambda: target)


def _scale_by_adam(beta1: float, eps: float) -> optax.GradientTransformation:
    """Returns `optax.scale_by_adam` with one division for each weight instead of three. Its state is the same.

    (mu / c1) / (sqrt(nu / c2) + eps) = mu (sqrt(c2) / c1) / (sqrt(nu) + eps sqrt(c2)),    c_i = 1 - beta_i^count
    """

    def update(grads: Any, state: Any, _params: Any = None) -> tuple[Params, optax.ScaleByAdamState]:
        count = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(grads, state.mu, beta1, order=1)
        nu = optax.tree.update_moment(grads, state.nu, ADAM_BETA2, order=2)
        root_c2 = jnp.sqrt(1 - ADAM_BETA2**count)
        scale = root_c2 / (1 - beta1**count)
        scaled_eps = eps * root_c2

        def direction(mean: jax.Array, square: jax.Array) -> jax.Array:
            return scale.astype(mean.dtype) * mean / (jnp.sqrt(square) + scaled_eps.astype(square.dtype))

        return jax.tree.map(direction, mu, nu), optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def _gradient_clipping(settings: Settings) -> optax.GradientTransformation:
    if not settings.grad_clip:
        return optax.identity()
    clippers = {"global_norm": _clip_global_norm, "norm": _clip_each_norm, "value": optax.clip}
    return clippers[settings.grad_clip_by](settings.grad_clip)


def _clip_global_norm(limit: float) -> optax.GradientTransformation:
    """Returns a transformation that scales all the gradients together down to a norm of at most `limit`.

    Unlike optax's, it only multiplies them, which XLA fuses with the optimiser's step.
    """

    def clip(grads: Any, _params: Any) -> Params:
        factor = limit / jnp.maximum(optax.tree.norm(grads), limit)
        return jax.tree.map(lambda grad: grad * factor.astype(grad.dtype), grads)

    return optax.stateless(clip)


def _clip_each_norm(limit: float) -> optax.GradientTransformation:
    """Returns a transformation that scales each array's gradient down to a norm of at most `limit`."""

    def clip(grad: jax.Array, _param: Any) -> jax.Array:
        return grad * (limit / jnp.maximum(jnp.linalg.norm(grad.ravel()), limit))

    return optax.stateless_with_tree_map(clip)
