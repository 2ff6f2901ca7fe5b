"""Checks and holds the changes that a program makes to the learning rates of an algorithm that it has built."""

from collections.abc import Mapping
from typing import Any

from headrace.checkpoint.supplied import validated
from headrace.configs.loading.read_only import refuse_change
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.core.imports import sparing_the_gpu
from headrace.core.schedules import Rates
from headrace.errors import InputError, UserCodeError
from headrace.run.pipeline.plan import Plan


class LearningRates:
    """The `ChangeableKeys` of a built algorithm's config. The algorithm takes the changes before it next works."""

    def __init__(self, plan: Plan) -> None:
        self.values: Rates = plan.settings.learning_rates
        self._plan = plan
        self._taken = dict(self.values)
        self._keys_known_to_work: set[str] = set(self.values) if plan.settings.run in ALGORITHMS else set()

    def change(self, keys: Mapping[str, Any]) -> None:
        """Changes all of these learning rates, or raises `InputError` and changes none."""
        others = [str(key) for key in keys if key not in self.values]
        if others:
            refuse_change(", ".join(others), changeable=self.values)
        fields = type(self._plan.settings).model_fields
        rates = {key: validated(key, fields[key].rebuild_annotation(), value) for key, value in keys.items()}
        for key, rate in rates.items():
            if not isinstance(rate, int | float | list):  # The type of a user's own key may allow more.
                raise InputError(f"{key}: can be changed to a number or a schedule, not to {rate!r}.")
            if key not in self._keys_known_to_work:
                self._check_own_algorithm(key)
        self.values.update(rates)

    def take_changes(self) -> Rates:
        """Returns the rates that differ from what they were at the last call."""
        changes = {key: rate for key, rate in self.values.items() if rate != self._taken[key]}
        self._taken.update(changes)
        return changes

    @sparing_the_gpu()
    def _check_own_algorithm(self, key: str) -> None:
        """Raises `InputError` unless the update of the user's algorithm follows a change of this key."""
        from headrace.learner.dry_run import rates_that_update_reads  # loads JAX

        plan = self._plan
        refusal = f"{key}: cannot be changed while {plan.settings.run} runs"
        try:
            self._keys_known_to_work = rates_that_update_reads(
                plan.settings, plan.specs, plan.replay.layout.frames_per_row
            )
        except Exception as error:
            raise InputError(f"{refusal}, since {UserCodeError.of(error, 'building it with traced rates')}") from None
        if key not in self._keys_known_to_work:
            raise InputError(f"{refusal}, since its update does not read settings.{key}.")
