"""Estimates how much memory the learner needs, and finds the config keys to lower when that is too much."""

from collections.abc import Iterator
from typing import TypeVar

from pydantic import BaseModel

from headrace.configs.networks.sizes import LearnerSize, learner_size
from headrace.configs.schema.common import Settings
from headrace.configs.schema.memory import with_memory
from headrace.run.pipeline.plan import Plan

# A checkpoint copies the whole state, and an update has gradients and published weights that are about as large.
STATE_COPIES = 2
BLOCK_COPIES = 2  # A block exists once as it was sampled, and once padded for the device.
# A key is named if its default would save at least this fraction of the memory.
NOTABLE_SAVING = 0.25

SectionT = TypeVar("SectionT", bound=BaseModel)


def learner_bytes(plan: Plan, traced: LearnerSize | None = None) -> int:
    """Returns the learner's memory. `traced` is what a trace of the user's code showed, if there is such code."""
    return host_bytes(plan, traced) + _algorithm_size(plan, traced).update_bytes


def host_bytes(plan: Plan, traced: LearnerSize | None = None) -> int:
    """Returns the part of the learner's memory that it needs on the host even with a GPU."""
    block_transitions = plan.replay.limiter_config.max_block_updates * plan.settings.rows_per_batch
    block_bytes = block_transitions * plan.replay.layout.sampled_row_bytes
    return STATE_COPIES * _algorithm_size(plan, traced).state_bytes + BLOCK_COPIES * block_bytes


def keys_to_lower(plan: Plan, traced: LearnerSize | None = None) -> list[str]:
    """Returns the keys that make the learner large, the one that would save the most first.

    The list is empty if the env's spaces are what makes it large.
    """
    settings = plan.settings
    estimate = _estimated_bytes(settings, plan)
    if traced and learner_bytes(plan, traced) * NOTABLE_SAVING > estimate:
        # The trace is far above the estimate, so the user's own layers are what is large.
        own_code = [key for key in settings.own_code if key != "augmentation"] or list(settings.own_code)
        return [*own_code, "train_batch_size"] if traced.update_bytes > traced.state_bytes else own_code
    savings = {}
    for key, variant in _with_one_default(settings, defaults=type(settings).model_construct()):
        if settings.is_size_key(key):
            savings[key] = 1 - _estimated_bytes(variant, plan) / estimate
    notable = [key for key, saving in savings.items() if saving >= NOTABLE_SAVING]
    return sorted(notable, key=lambda key: savings[key], reverse=True)


def _algorithm_size(plan: Plan, traced: LearnerSize | None) -> LearnerSize:
    return traced or learner_size(plan.settings, plan.specs)


def _estimated_bytes(settings: Settings, plan: Plan) -> int:
    """Returns the learner's memory with other settings than the plan's, for blocks of a single batch."""
    size = learner_size(settings, with_memory(plan.specs, settings))
    batch_bytes = settings.steps_per_batch * (settings.frame_stack + 1) * plan.specs.record.itemsize
    return STATE_COPIES * size.state_bytes + size.update_bytes + BLOCK_COPIES * batch_bytes


def _with_one_default(section: SectionT, defaults: BaseModel, prefix: str = "") -> Iterator[tuple[str, SectionT]]:
    """Yields each dotted key, with a copy of the section in which that key alone has its default."""
    for name, value in section:
        default = getattr(defaults, name, value)
        if isinstance(value, BaseModel) and isinstance(default, BaseModel):
            for key, variant in _with_one_default(value, default, f"{prefix}{name}."):
                yield key, section.model_copy(update={name: variant})
        else:
            yield prefix + name, section.model_copy(update={name: default})
