"""XQC: SAC whose critics are easy to optimise, by batch normalisation, weight projection and a cross-entropy loss.

Palenicek et al., 2025, "XQC: Well-conditioned Optimization Accelerates Deep Reinforcement Learning".

The critics learn as in `categorical_sac.py`. The actor and the temperature then learn as in SAC, once in
`policy_delay` updates. The actor's running statistics follow every batch, also in the updates that skip it.
"""

from functools import partial
from typing import Any

from headrace.configs.schema.algorithms.categorical_sac import XQCSettings
from headrace.core.specs import Specs
from headrace.learner.algorithms.categorical_sac import CategoricalSAC
from headrace.learner.algorithms.optimizer import OptimizerFactory
from headrace.learner.networks.torsos import BatchNormBody
from headrace.learner.types import Observation, PRNGKey


class XQC(CategoricalSAC):
    """Categorical SAC with plain stacks of batch-normalised layers."""

    Settings = XQCSettings
    settings: XQCSettings

    def __init__(self, settings: XQCSettings, specs: Specs, *, make_optimizer: OptimizerFactory | None = None) -> None:
        make_body = partial(BatchNormBody, momentum=settings.batch_norm_momentum)
        super().__init__(settings, specs, make_body, make_optimizer=make_optimizer)

    def skip_policy(self, state: Any, obs: Observation, key: PRNGKey) -> Any:
        _, network_state = self.actor.train(state.actor, obs, key=key)
        return state._replace(actor=state.actor | network_state)
