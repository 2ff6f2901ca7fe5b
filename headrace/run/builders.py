"""Makes RLlib's config builders, such as `DQNConfig`, from the registry. Users import them from `headrace.configs`."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from headrace.configs.builders import ConfigBuilder, DefaultModelConfig
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.configs.schema.common import Settings
from headrace.run.preparation.loading import load_trials

if TYPE_CHECKING:
    from headrace.core.paths import Location
    from headrace.run.algorithm_classes import Algorithm


class AlgorithmConfig(ConfigBuilder):
    """The base of every algorithm's builder. It collects config keys, and can check them and start a run."""

    @property
    def algo_class(self) -> type["Algorithm"]:
        """The algorithm's class, such as `DQN`."""
        # This import loads Gymnasium and the replay, which a file that only defines a config does not need.
        from headrace.run.algorithm_classes import class_for

        return class_for(ALGORITHMS[self._run])

    def validate(self) -> None:
        """Raises an `InputError` that lists the config's problems, if it has any."""
        load_trials(self)

    def build(
        self, env: Any = None, output: "Location | None" = None, logger_creator: object = None, use_copy: bool = True
    ) -> "Algorithm":
        """Returns a run that advances by one iteration with each call of `.train()`.

        `logger_creator` and `use_copy` are accepted for RLlib's scripts and ignored. The logs go to `output`.
        """
        return self.algo_class(self.copy().environment(env), output=output)

    build_algo = build

    def with_keys_from_elsewhere(self, keys: Mapping[str, Any]) -> Self:
        """Sets keys that the calling line did not write, so that messages about them do not point at that line."""
        self.update_from_dict(keys)
        self._set_at.clear()
        return self


def public_names() -> dict[str, Any]:
    """Returns what `headrace.configs` exports for writing a config, by name."""
    builders = [builder_for(settings_class) for settings_class in ALGORITHMS.values()]
    return {
        "AlgorithmConfig": AlgorithmConfig,
        "DefaultModelConfig": DefaultModelConfig,
        **{builder.__name__: builder for builder in builders},
    }


@cache
def builder_for(settings_class: type[Settings]) -> type[AlgorithmConfig]:
    """Returns the builder class for an algorithm, named after its settings: `TQCSettings` gives `TQCConfig`."""
    name = settings_class.__name__.removesuffix("Settings") + "Config"
    namespace = {
        "__module__": "headrace.configs",  # Pickle finds the class again by this module and the name.
        "__doc__": f"Builds a config for {settings_class.run}. Its methods take config keys and return the builder.",
        "_run": settings_class.run,
    }
    return type(name, (AlgorithmConfig,), namespace)
