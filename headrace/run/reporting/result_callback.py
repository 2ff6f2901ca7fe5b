"""Calls the user's `on_train_result`, and checks the metrics that it adds to a result."""

import re
from typing import Any

from headrace.actors.callbacks import Unavailable, as_metric, is_number, make_hooks
from headrace.actors.metrics_logger import MetricsLogger
from headrace.configs import result_keys
from headrace.configs.schema.common import Settings
from headrace.errors import RunError, Terminated, UserCodeError
from headrace.run.reporting.results import FlatResult, flat, growth, nested, with_older_names


class _WithOlderNames(dict[str, Any]):
    """A nested result in which RLlib's older names can be read too, although it does not hold them."""

    def __init__(self, result: dict[str, Any], older: dict[str, Any]) -> None:
        super().__init__(result)
        self._older = older
        for key, value in result.items():
            if isinstance(value, dict):
                self[key] = _WithOlderNames(value, older.get(key, {}))

    def __missing__(self, key: str) -> Any:
        return self._older[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else self._older.get(key, default)


class ResultCallback:
    """Wraps `on_train_result`. It keeps an error in `failure`, so that the driver can write a checkpoint first."""

    def __init__(self, settings: Settings, previous: FlatResult) -> None:
        """Makes the user's hooks. `previous` is the last result before a resume, or else empty."""
        self._previous = previous
        self._logger = MetricsLogger(warns=True)
        self.failure: RunError | None = None
        try:
            self._hooks = make_hooks(settings, ["on_train_result"])["on_train_result"]
        except Terminated:
            raise
        except (Exception, SystemExit) as error:
            raise UserCodeError.of(error, "making the callbacks") from error

    def call(self, result: FlatResult) -> FlatResult:
        """Calls the hooks with a copy of the result, and returns the keys that they add. Other changes are ignored."""
        if not self._hooks:
            return {}
        older = with_older_names(result) | growth(result, self._previous)
        copy = _WithOlderNames(nested(result) | {"custom_metrics": {}}, older)
        self._previous = result
        self._logger.values = {}
        algorithm = Unavailable("algorithm", "a callback only observes the run. Change it between calls of train()")
        vars(algorithm)["iteration"] = result[result_keys.ITERATION]
        arguments = {"result": copy, "metrics_logger": self._logger, "algorithm": algorithm, "trainer": algorithm}
        try:
            for hook in self._hooks:
                hook(arguments)
        except Terminated:
            raise
        except (Exception, SystemExit) as error:
            self.failure = UserCodeError.of(error, "on_train_result")
            return {}
        logged = {name: each.value for name, each in self._logger.values.items()}
        added = {key: value for key, value in (flat(copy) | logged).items() if key not in result}
        for key, value in added.items():
            if not _is_valid_key(key, result) or not (value is None or is_number(value)):
                self.failure = RunError(
                    f"on_train_result set {key!r} to {value!r}. It may add only numbers, under new names made of "
                    "letters, digits, spaces and the characters _/.-"
                )
                return {}
        return {key: as_metric(value) for key, value in added.items()}


def _is_valid_key(key: str, result: FlatResult) -> bool:
    """Returns whether a new key has a plain name, and neither lies under one of the result's keys nor holds one."""
    clashes = any(f"{key}/".startswith(f"{own}/") or own.startswith(f"{key}/") for own in result)
    return not clashes and bool(re.fullmatch(r"\w[\w /.-]*", key))
