"""Defines `Settings`, the base class of every algorithm's validated config."""

import inspect
import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from fractions import Fraction
from operator import attrgetter
from typing import TYPE_CHECKING, ClassVar

from headrace.configs.networks.counting import SizeCounter
from headrace.configs.networks.shapes import ENCODER_KEYS
from headrace.configs.schema.rules import Conflict, Inactive, OutOfReach
from headrace.configs.schema.sections import EncoderSettings
from headrace.configs.schema.shared_keys import SharedKeys
from headrace.core.imports import is_import_path

if TYPE_CHECKING:
    from headrace.core.schedules import Rates
    from headrace.core.specs import LeafSpec, Specs


class Settings(SharedKeys):
    """Holds an algorithm's config keys, the rules for them, and the values that follow from them.

    A subclass adds its keys as fields, lists them in `shape_keys`, `size_keys` or `width_keys` where those apply
    (see `Section`), and overrides the methods that state its rules. The rules for the shared keys are in
    `combinations.py`, `inactive.py` and `out_of_reach.py`.
    """

    run: ClassVar[str]  # The algorithm's name, as a config's `run` gives it.
    implementation: ClassVar[str]  # The import path of the algorithm's class.
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous", "discrete")
    imported: ClassVar[bool] = True  # False for a user's algorithm that was not imported, whose own keys are unknown.
    ape_x: ClassVar[bool] = False
    unsupported_keys: ClassVar[str] = ""  # An actor-critic refuses these inherited keys, unless at their defaults.
    why_no_memory: ClassVar[str] = ""  # If it cannot take `model.use_lstm`: the words that follow its name to say why.

    # The rules that an algorithm overrides. Where two rules name one key, the first gives the notice its reason.

    def conflicting_keys(self) -> Iterator[Conflict]:
        """Yields each contradiction among the algorithm's own keys."""
        yield from ()

    def conflicting_keys_for(self, specs: "Specs") -> Iterator[Conflict]:
        """Yields each of the algorithm's own keys that contradicts these spaces."""
        yield from ()

    def inactive_keys(self) -> Iterator[Inactive]:
        """Yields the keys that this algorithm does not use, given the values of the others."""
        yield from ()

    def inactive_network_keys(self) -> Iterator[Inactive]:
        """Yields the same for the networks' keys. It is skipped for a user's algorithm, which may build others."""
        yield from ()

    def inactive_network_keys_for(self, specs: "Specs") -> Iterator[Inactive]:
        """Yields the networks' keys that have no effect with these spaces. It too is skipped for a user's algorithm."""
        yield from ()

    def out_of_reach_for(self, specs: "Specs") -> Iterator[OutOfReach]:
        """Yields the algorithm's own keys whose values cannot be reached with these spaces."""
        yield from ()

    def declare_networks(self, counter: SizeCounter) -> None:
        """Adds the algorithm's layers to the counter, so that the driver can estimate their memory without JAX."""

    def policy_leaves(self, specs: "Specs") -> list[int]:
        """Returns the indices of the observation's leaves that the policy needs in order to act."""
        return list(range(len(specs.leaves)))

    def encoders_by_key(self, leaf: "LeafSpec | None" = None) -> dict[str, list[EncoderSettings]]:
        """Returns, for each encoder key such as `model.conv_filters`, the encoders that take their value from it.

        With a `leaf`, it leaves out the encoders that do not see that part of the observation.
        """
        sections = {name: section for name, section in self if isinstance(section, EncoderSettings)}
        return {f"{name}.{key}": [section] for name, section in sections.items() for key in ENCODER_KEYS}

    # What follows from the declared keys.

    @classmethod
    def is_shape_key(cls, key: str) -> bool:
        """Returns whether a dotted key determines the networks or the stored transitions."""
        return any(fnmatchcase(key, pattern) for pattern in cls.declared_keys("shape_keys", "width_keys"))

    @classmethod
    def is_size_key(cls, key: str) -> bool:
        """Returns whether a dotted key can make the learner need much memory."""
        return any(fnmatchcase(key, pattern) for pattern in cls.declared_keys("size_keys", "width_keys"))

    @classmethod
    def supports(cls, key: str) -> bool:
        """Returns false for a key in `unsupported_keys`, unless a subclass has declared it again."""
        for base in cls.__mro__:
            if key in vars(base).get("unsupported_keys", "").split():
                return False
            if key in inspect.get_annotations(base):
                break
        return True

    @property
    def configured_layer_widths(self) -> list[int]:
        """The width of every dense layer that the config lists, whether or not it is built for a given env."""
        return [width for key in self.declared_keys("width_keys") for width in attrgetter(key)(self)]

    # What follows from the shared keys.

    @property
    def is_offline(self) -> bool:
        """Whether the run learns from logged data alone, and so has no env runner."""
        return False

    @property
    def runners(self) -> int:
        """The number of env runners. With `num_env_runners: 0` there is still one, in the driver's process."""
        return max(1, self.num_env_runners)

    @property
    def shards(self) -> int:
        """The number of replay shards, which is at most the number of env runners."""
        wanted = min(self.optimizer.num_replay_buffer_shards, self.runners)
        return wanted if self.replay_buffer_config.capacity >= self.runners else 1

    @property
    def evaluators(self) -> int:
        """The number of evaluators, which is 0 if the run does not evaluate."""
        return max(1, self.evaluation_num_env_runners) if self.evaluation_interval else 0

    @property
    def custom_models(self) -> dict[str, str]:
        """The import paths of the user's networks, by config key."""
        paths = {f"{name}.custom_model": getattr(section, "custom_model", None) for name, section in self}
        return {key: path for key, path in paths.items() if path}

    @property
    def own_code(self) -> dict[str, str]:
        """The import paths of all the user's code that the learner runs, by config key."""
        paths = {"run": self.run, "augmentation": self.augmentation or ""}
        return {key: path for key, path in paths.items() if is_import_path(path)} | self.custom_models

    @property
    def learning_rates(self) -> "Rates":
        """The number or the schedule of each key that is named `lr` or ends in `_lr`."""
        by_name = {key: value for key, value in self if key == "lr" or key.endswith("_lr")}
        return {key: value for key, value in by_name.items() if type(value) in (int, float, list)}

    @property
    def real_gpus(self) -> float:
        """The number of physical GPUs that the config asks for."""
        return 0 if self.fake_gpus else self.num_gpus or 0

    @property
    def demonstrations_per_batch(self) -> int:
        """The number of transitions in each batch that come from the demonstrations."""
        return round(self.demonstrations.share * self.train_batch_size) if self.demonstrations.source else 0

    @property
    def is_recurrent(self) -> bool:
        """Whether the policy has memory, and the replay therefore holds sequences."""
        return self.model.use_lstm

    @property
    def sequence_length(self) -> int:
        """The most steps that are learned from in one row of the replay, which is 1 unless the policy is recurrent."""
        return self.model.max_seq_len - self.burn_in_len if self.is_recurrent else 1

    @property
    def burn_in(self) -> int:
        """The number of steps before those, over which the network is unrolled too."""
        return self.burn_in_len + self.replay_buffer_config.replay_burn_in if self.is_recurrent else 0

    @property
    def rows_per_batch(self) -> int:
        """The number of transitions in a batch, or of sequences if the policy is recurrent."""
        return self.train_batch_size

    @property
    def batch_unit(self) -> str:
        """What `train_batch_size` and the replay ratio count."""
        return "sequences" if self.is_recurrent else "transitions"

    @property
    def steps_per_batch(self) -> int:
        """The number of observations on which one pass of a network over a batch computes."""
        return self.rows_per_batch * (self.burn_in + self.sequence_length)

    @property
    def n_steps(self) -> tuple[int, int]:
        """The lowest and the highest `n_step`, which are equal unless it is a range."""
        return self.n_step if isinstance(self.n_step, tuple) else (self.n_step, self.n_step)

    @property
    def updates_per_env_step(self) -> Fraction:
        """The number of gradient updates for each env step, as an exact fraction."""
        if self.training_intensity is not None or self.ape_x:
            return Fraction(str(self.training_intensity or 1)) / self.train_batch_size
        length = self.n_steps[1] if self.rollout_fragment_length == "auto" else self.rollout_fragment_length
        return Fraction(1, length * self.num_envs_per_env_runner * self.runners)

    @property
    def replay_ratio(self) -> float:
        """The number of transitions, or whatever else `batch_unit` says, trained on for each env step."""
        return float(self.updates_per_env_step * self.train_batch_size)

    @property
    def updates_per_target_sync(self) -> int:
        """The target period in updates. RLlib counts it in env steps, but in trained transitions for Ape-X."""
        updates_per_unit = Fraction(1, self.train_batch_size) if self.ape_x else self.updates_per_env_step
        return max(1, math.ceil(self.target_network_update_freq * updates_per_unit))

    @property
    def has_target_networks(self) -> bool:
        """Whether the algorithm has target networks, and so uses `tau` and `target_network_update_freq`."""
        return not any("target_network_update_freq" in rule.keys.split() for rule in self.inactive_keys())

    @property
    def beta_schedule(self) -> list[tuple[int, float]]:
        """The importance-sampling exponent, as the (env step, beta) points at the start and end of its annealing."""
        first = self.replay_buffer_config.beta
        last = first if self.final_prioritized_replay_beta is None else self.final_prioritized_replay_beta
        return [(0, first), (self.prioritized_replay_beta_annealing_timesteps, last)]
