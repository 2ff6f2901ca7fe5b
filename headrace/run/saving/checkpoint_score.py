"""Finds the score by which a checkpoint is ranked, where `checkpoint_score_attribute` names one."""

from collections.abc import Callable

from headrace.configs import result_keys
from headrace.core.messages import PolicySnapshot
from headrace.run.evaluations import EVALUATED_AT_UPDATES, EVALUATION_PREFIX, POLL_S
from headrace.run.pipeline.base import Pipeline
from headrace.run.reporting.results import FlatResult, evaluation_result
from headrace.run.saving.saver import ScoreFunction


def score_function(
    key: str, result: FlatResult, policy: PolicySnapshot, pipeline: Pipeline, is_cut_short: Callable[[], bool]
) -> ScoreFunction:
    """Returns the function that gives the saver the score of a checkpoint of this policy.

    An evaluation score must be that of exactly these weights. If the result's is not, this starts an evaluation, for
    which the function waits until the run is cut short.
    """
    if not key.startswith(EVALUATION_PREFIX) or result[EVALUATED_AT_UPDATES] == policy.weights.version:
        return lambda: result.get(key)
    if is_cut_short():
        return lambda: None
    pending = pipeline.evaluate(result[result_keys.STEPS], policy)

    def wait_for_score() -> float | None:
        while not pending.done(POLL_S):
            if is_cut_short():
                return None
        evaluation = pending.result()
        return None if evaluation and evaluation.cut_short else evaluation_result(evaluation).get(key)

    return wait_for_score
