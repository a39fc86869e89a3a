"""How much a model reads and writes: a pretrained network's positions, or else what it learned."""

import dataclasses
from typing import Any

from jaxdiff.diffusion import edits
from jaxdiff.diffusion.gaps import slotted_length
from jaxdiff.networks import NetworkSpec
from jaxdiff.sampling.base import SamplerSpec
from jaxdiff.settings import DataSettings
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.types import Task

_MOST_POSITIONS = 8192  # T5 has no limit, and some models one that no cache here could fill
_ROOM_AFTER_A_CUT = 64  # for the output of a decoder whose source was too long


def positions_of(spec: NetworkSpec, data: DataSettings) -> int:
    """Returns how many tokens the network reads in generation."""
    return min([_MOST_POSITIONS, *(limit for _, limit in spec.length_limits(data).values())])


def as_read(method: Any, data: DataSettings) -> DataSettings:
    """Returns the maximum lengths in the positions that the network reads."""
    room = data.room
    if method.needs.edits:
        room = max(room, data.max_source_len * bool(data.source)) + edits.SLACK
        data = data if method.reads_source else dataclasses.replace(data, source="")
    length = slotted_length(room) if method.needs.gap_slots else room + 2
    return dataclasses.replace(data, max_target_len=length)


def longest_stock_source(spec: NetworkSpec, positions: int) -> int:
    """Returns the positions, less a few for the output where that shares them."""
    return positions - (0 if spec.has_encoder else min(_ROOM_AFTER_A_CUT, positions // 4))


def longest_source(model: ModelMetadata) -> int:
    """Returns the most tokens of a source that the model can read."""
    settings, spec = model.settings, model.network_spec
    trained = settings.data.max_source_len
    if model.task.stock:
        return max(trained, longest_stock_source(spec, model.task.stock.positions))
    if not settings.model.pretrained or settings.method.needs.edits:  # `edit` reads in windows.
        return trained
    limits = spec.length_limits(as_read(settings.method, settings.data))
    spare = [limit - used for keys, (used, limit) in limits.items() if "max_source_len" in keys]
    return max(trained, min([_MOST_POSITIONS, *(trained + each for each in spare)]))


def widest_task(model: ModelMetadata, sampler: SamplerSpec | None = None) -> Task:
    """Returns the task with all the room that `sampler` can have, or with none a likelihood.

    That is the network's positions if it is pretrained, and the text is not tied to a canvas.
    """
    method: Any = model.settings.method
    task, data = model.task, model.settings.data
    block_size = getattr(method, "block_size", 0)
    if sampler is None:
        is_free = method.needs.causal or block_size or task.stock
    else:
        is_free = sampler.writes_on(method)
    is_one_block = block_size > task.room + 1 and not task.stock
    if not (model.settings.model.pretrained and is_free) or is_one_block:
        return task
    positions = positions_of(model.network_spec, data)
    is_shared = any("+" in keys for keys in model.network_spec.length_limits(data))
    shared = positions if is_shared and not task.stock else 0
    room = max(task.room, positions - 2)
    return dataclasses.replace(task, room=room, is_open_ended=True, shared_positions=shared)


def task_for(model: ModelMetadata, sampler: SamplerSpec) -> Task:
    """Returns the task as it was trained, unless the sampler's limit on the length needs more."""
    return widest_task(model, sampler) if limit_of(sampler) > model.task.room else model.task


def limit_of(sampler: SamplerSpec) -> int:
    """Returns its `max_new_tokens` or its `max_length`, or 0 if it has neither."""
    return max(getattr(sampler, key, 0) for key in ("max_new_tokens", "max_length"))


def default_new_tokens(model: ModelMetadata, sampler: SamplerSpec) -> int:
    """Returns the `max_new_tokens` under which a wider task stops where the trained one does."""
    method: Any = model.settings.method
    opening = method.opening(model.task) if sampler.left_to_right else ()
    return model.task.room + max(len(opening), 1)
