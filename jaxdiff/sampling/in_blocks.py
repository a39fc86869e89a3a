"""Runs any CanvasSampler on a model that is read in blocks, by showing it the open block alone."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.ops import vocabulary_head
from jaxdiff.sampling.base import SamplerSpec
from jaxdiff.sampling.block_reader import Column
from jaxdiff.sampling.block_sampler import BlockModel, BlockSampler, BlockState, Flags, Pass
from jaxdiff.sampling.canvas import CanvasSampler, Denoiser
from jaxdiff.types import Canvas, Count, Hidden, Keys, Places
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold
from jaxdiff.utils.token_rows import where_rows

_BLOCK_OPTIONS = BlockSampler.defaults().keys() - CanvasSampler.defaults().keys()


class RuleState(NamedTuple):
    """Where the rule stands in the open block."""

    state: Any  # the rule's own
    steps_taken: Column


@dataclass(frozen=True)
class InBlocks(BlockSampler):
    """Runs a remasking rule from its first step to its last on each block in turn.

    `in_blocks` makes a subclass for each rule, which also has the rule's options as its fields.
    """

    rule_class: ClassVar[type[CanvasSampler]]

    @property
    def rule(self) -> CanvasSampler:
        """The rule, with this sampler's values of its options."""
        fields = dataclasses.fields(self.rule_class)
        return self.rule_class(**{field.name: getattr(self, field.name) for field in fields})

    def open_block(self, model: BlockModel, block: Column) -> RuleState:
        return RuleState(self.rule.init(_block_denoiser(model, block)), jnp.zeros_like(block))

    def denoise_block(
        self, model: BlockModel, state: BlockState, read: Pass, active: Flags, keys: Keys
    ) -> tuple[BlockState, Flags]:
        """Takes one step of the rule. The block then holds the rule's `preview`."""
        rule = self.rule
        places, is_inside = _places(model, state.block)
        rows = jnp.arange(len(places))[:, None]
        columns = jnp.where(is_inside, places, state.canvas.shape[1])
        caches = state.caches

        def with_block(tokens: Canvas) -> Canvas:
            return state.canvas.at[rows, columns].set(tokens, mode="drop")

        def denoise(tokens: Canvas, _: Flags | None) -> Hidden:
            nonlocal caches  # The rule knows of no cache, so each of its passes leaves it here.
            hidden, caches = read(with_block(tokens), caches)
            return token_rows.take(hidden, places - state.block)

        denoiser = _block_denoiser(model, state.block)._replace(denoise=denoise)
        index = state.in_block.steps_taken
        keys = fold(keys, places[:, 0] if rule.same_keys else state.passes)
        stepped = RuleState(rule.step(denoiser, state.in_block.state, index, keys), index + 1)
        canvas = with_block(rule.preview(denoiser, stepped.state).ids)

        is_finished = stepped.steps_taken[:, 0] >= jnp.ravel(rule.max_steps(denoiser))
        if (is_done := rule.done(denoiser, stepped.state)) is not None:
            is_finished |= is_done
        canvas, stepped = where_rows(active, (canvas, stepped), (state.canvas, state.in_block))
        return state._replace(canvas=canvas, in_block=stepped, caches=caches), is_finished

    def steps_a_block(self, model: BlockModel) -> Count:
        return self.rule.max_steps(_block_denoiser(model, model.readers[0].offset))

    def check(self) -> None:
        super().check()
        self.rule.check()

    def cannot_run(self, method: Any, causal: bool) -> str | None:
        return self.rule.cannot_run(method, causal) or super().cannot_run(method, causal)


def in_blocks(
    sampler: SamplerSpec, method: Any, own: Mapping[str, Any], given: Mapping[str, Any]
) -> SamplerSpec:
    """Returns the sampler as it runs on this model: in blocks, if the model or the call has them.

    The blocks, the length and the cache are then those of the model's `own` options.
    """
    if not (isinstance(sampler, CanvasSampler) and sampler.runs_in_blocks):
        return sampler
    options = {field.name: getattr(sampler, field.name) for field in dataclasses.fields(sampler)}
    of_blocks = {key: own[key] for key in _BLOCK_OPTIONS & own.keys() - options.keys()}
    if not (method.needs.reads_blocks or of_blocks.keys() & given.keys()):
        return sampler
    if sampler.max_length:
        of_blocks.pop("max_new_tokens", None)
    rule_class: Any = type(sampler)
    return _class_for(rule_class)(**of_blocks, **options)


@functools.cache
def _class_for(rule_class: type[CanvasSampler]) -> type[InBlocks]:
    """Returns InBlocks with the rule's fields. Options are set and traced as one flat list."""
    fields = [(each.name, each.type, copy.copy(each)) for each in dataclasses.fields(rule_class)]
    made: Any = dataclasses.make_dataclass(
        rule_class.__name__, fields, bases=(InBlocks,), frozen=True
    )
    made.rule_class = rule_class
    made.algorithm = rule_class.algorithm
    made.served_numbers = rule_class.served_numbers
    return made


def _places(model: BlockModel, block: Column) -> tuple[Int[Array, "batch size"], Places]:
    """Returns the places that the rule is shown, and which of them lie in the block and the text.

    A block that begins within the prompt is shown from its first new place on.
    """
    reader = model.readers[0]
    places = jnp.maximum(block, 0) + jnp.arange(reader.size)
    return places, places < jnp.minimum(block + reader.size, reader.length)


def _block_denoiser(model: BlockModel, block: Column) -> Denoiser:
    """Returns the model as if the block were its whole canvas, with end tokens past the text."""
    denoiser = model.denoiser
    places, is_inside = _places(model, block)
    given = token_rows.take(denoiser.given, places)
    needs_text = denoiser.needs_text
    return denoiser._replace(
        head=vocabulary_head.forbid(denoiser.head, [denoiser.mask]),
        given=jnp.where(is_inside, given, denoiser.task.vocabulary.eos),
        needs_text=None if needs_text is None else token_rows.take(needs_text, places),
    )
