"""`sampler=plain`: ancestral sampling, y_i ~ p(· | y_<i), a token a pass, with a KV cache.

Beam search and speculative decoding share its `Decoding`: its opening, its rules and its end.
A place is an index into a row of `ids`, which holds the opening and then what is written.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.errors import require
from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.attention import write_rows
from jaxdiff.sampling import rules
from jaxdiff.sampling.base import Conditioned, SamplerSpec, cap, check_one_limit
from jaxdiff.sampling.rules import Logits, Places
from jaxdiff.sampling.token_choice import TokenChoice, is_on, traced
from jaxdiff.types import (
    Cache,
    Count,
    Head,
    Index,
    Keys,
    Memory,
    Network,
    Output,
    SkippingNetwork,
    Task,
    Tokens,
)
from jaxdiff.utils import token_rows

Ids = Int[Array, "batch length"]
Lengths = Int[Array, "batch"]
Scores = Float[Array, "batch length"]


class Decoding(NamedTuple):
    """A left-to-right model with its prompts: what stays the same from step to step."""

    method: Any
    task: Task
    net: Network
    memory: Memory
    head: Head
    source: Tokens  # what was encoded
    opening: Int[Array, "batch given"]  # the tokens that the decoder starts from
    fixed: Tokens  # the opening, and then the prefix with which the text must begin
    num_steps: int  # the most tokens that any row writes
    end: Lengths  # the first place that a row may not fill

    @property
    def opening_length(self) -> int:
        """The number of tokens that the decoder starts from."""
        return self.opening.shape[1]

    @property
    def forces_end(self) -> bool:
        """Whether a row's last place always takes the end token."""
        return self.task.stock is not None and self.task.stock.forces_end

    @property
    def ends(self) -> Int[Array, "ends"]:
        """The tokens that end a text."""
        return jnp.array(self.task.ends)

    def first_ids(self, spare: int = 0) -> Ids:
        """Returns the opening, with padding for the text and for `spare` more places."""
        columns = 0, self.num_steps + spare
        return jnp.pad(self.opening, ((0, 0), columns), constant_values=self.task.vocabulary.pad)

    def first_cache(self) -> Cache:
        """Returns the cache once all but the last token of the opening have been read."""
        cache = self.net.start_cache(self.memory, self.opening_length + self.num_steps - 1)
        for place in range(self.opening_length - 1):
            _, cache = self.net.extend(self.memory, cache, self.opening[:, place], jnp.int32(place))
        return cache

    def extend(
        self, cache: Cache, ids: Ids, place: Index, wanted: Bool[Array, "batch"]
    ) -> tuple[Array, Cache]:
        """Reads the token before `place`, and returns the state that predicts it and the cache.

        In a row that is not `wanted` the state is zeros, on which the CPU kernels spend nothing.
        """
        last = jnp.take_along_axis(ids, jnp.reshape(place - 1, (-1, 1)), axis=1, mode="clip")
        net = self.net.only(wanted[:, None]) if isinstance(self.net, SkippingNetwork) else self.net
        hidden, cache = net.extend(self.memory, cache, last[:, 0], jnp.squeeze(place - 1))
        return jnp.where(wanted[:, None], hidden, 0), cache

    def or_fixed(self, places: Places, tokens: Places) -> Places:
        """Returns `tokens`, except at those `places` that the opening and the prefix take."""
        own = jnp.take_along_axis(self.fixed.ids, places, axis=1, mode="clip")
        return jnp.where(places < self.fixed.length[:, None], own, tokens)

    def written(self, ids: Ids, length: Lengths) -> Bool[Array, "batch length"]:
        """Returns the places after the opening, among each row's first `length`."""
        places = jnp.arange(ids.shape[1])
        return (places >= self.opening_length) & (places < jnp.minimum(length, self.end)[:, None])

    def has_stopped(self, ids: Ids, length: Lengths) -> Bool[Array, "batch"]:
        """Returns whether a row's first `length` tokens hold an end token, or fill the row."""
        is_end = self.written(ids, length) & jnp.isin(ids, self.ends)
        return is_end.any(axis=1) | (length >= self.end)

    def text_length(self, ids: Ids, length: Lengths) -> Lengths:
        """Returns how many tokens of text each row's first `length` places hold."""
        settled = jnp.where(self.written(ids, length), ids, self.task.vocabulary.pad)
        return self.read_output(settled).tokens.length

    def read_output(self, ids: Ids) -> Output:
        """Returns the text before the first `</s>`. Without a chosen one it is unfinished."""
        vocabulary = self.task.vocabulary
        ids = jnp.where(jnp.isin(ids, self.ends), vocabulary.eos, ids)
        text = jnp.where(self.written(ids, self.end), ids, vocabulary.pad)
        is_chosen = self.written(ids, self.end - self.forces_end)
        has_ended = (is_chosen & (ids == vocabulary.eos)).any(axis=1)
        return Output(token_rows.read_text(text, vocabulary), unfinished=~has_ended)


class DecodingState(NamedTuple):
    """The cache holds all but the last of the tokens so far."""

    ids: Ids
    length: Lengths
    cache: Cache
    log_probabilities: Scores  # of `ids`


@dataclass(frozen=True)
class LeftToRight(SamplerSpec, algorithm="plain"):
    """Writes one token a pass. The options mean what they do in `transformers`; 0 turns one off."""

    steps: int = traced(0)  # a limit on the new tokens
    min_length: int = traced(0, off=0)
    max_length: int = traced(0)
    max_new_tokens: int = traced(0)
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = traced(1.0, off=1.0)

    left_to_right: ClassVar[bool] = True
    served_numbers: ClassVar = ("top_k", "top_p", "min_p", "min_length", "repetition_penalty")

    def init(self, model: Decoding) -> Any:
        length = jnp.full_like(model.end, model.opening_length)
        ids = model.first_ids()
        return DecodingState(ids, length, model.first_cache(), jnp.zeros(ids.shape))

    def step(self, model: Decoding, state: Any, index: Index, keys: Keys) -> Any:
        """Reads the last token, and chooses the one after it."""
        place = model.opening_length + index
        places = jnp.broadcast_to(place, (len(state.ids), 1))
        was_done = self.done(model, state)[:, None]
        hidden, cache = model.extend(state.cache, state.ids, place, ~was_done[:, 0])
        logits = vocabulary_head.logits(hidden, model.head)
        pick = functools.partial(self.pick, keys)
        token, score = self.choose_at(model, pick, state.ids, places, logits)
        ids = write_rows(state.ids, token[:, None], places[:, 0], axis=1)
        scores = write_rows(state.log_probabilities, score[:, None], places[:, 0], axis=1)
        ids = jnp.where(was_done, state.ids, ids)
        scores = jnp.where(was_done, state.log_probabilities, scores)
        return DecodingState(ids, places[:, 0] + 1, cache, scores)

    def choose_at(
        self,
        model: Decoding,
        pick: Callable[[Float[Array, "batch vocabulary"]], Int[Array, "batch"]],
        ids: Ids,
        place: Int[Array, "batch 1"],
        logits: Float[Array, "batch vocabulary"],
    ) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
        """Returns `pick`'s token for each row's place, and its log-probability before any rule."""
        ruled = self.apply_rules(model, ids, place, logits[:, None])[:, 0]
        token = model.or_fixed(place, pick(ruled)[:, None])
        logit = jnp.take_along_axis(logits, token, axis=1)[:, 0]
        return token[:, 0], logit - jax.nn.logsumexp(logits, axis=1)

    def apply_rules(self, model: Decoding, ids: Ids, places: Places, logits: Logits) -> Logits:
        """Returns the logits for each of `places`, under the rules on the tokens before it."""
        task = model.task
        text = after_source(model.source, ids) if task.continues_source else ids
        in_text = places + text.shape[1] - ids.shape[1]
        if is_on(self.repetition_penalty, off=1):
            logits = rules.with_penalty(logits, text, in_text, self.repetition_penalty)
        if self.no_repeat_ngram_size:
            logits = rules.without_repeats(logits, text, in_text, self.no_repeat_ngram_size)
        if is_on(self.min_length):
            lengths = places + model.source.length[:, None] * task.continues_source
            logits = rules.without_early_end(logits, lengths, self.min_length, model.ends)
        if model.forces_end:
            is_last = places == model.end[:, None] - 1
            logits = rules.with_forced_end(logits, is_last, task.vocabulary.eos)
        return logits

    def finish(self, model: Decoding, state: Any) -> Output:
        return model.read_output(state.ids)

    def done(self, model: Decoding, state: Any) -> Bool[Array, "batch"]:
        return model.has_stopped(state.ids, state.length)

    def so_far(self, model: Decoding, state: Any) -> tuple[Tokens, Lengths]:
        return self.preview(model, state), model.text_length(state.ids, state.length)

    def log_probabilities(self, model: Decoding, state: Any) -> Scores | None:
        is_text = token_rows.is_text(state.ids, model.task.vocabulary)
        is_text &= model.written(state.ids, model.end)
        return token_rows.compact(state.log_probabilities, is_text, 0).ids

    def max_steps(self, model: Decoding) -> Count:
        return model.num_steps

    def writes_on(self, method: Any) -> bool:
        return True

    def most_tokens(self) -> Count:
        """Returns the limit that `steps` sets on the new tokens, or 0 for none."""
        return self.steps

    def encode(self, method: Any, task: Task, net: Network, source: Tokens) -> Memory:
        return net.encode(split_opening(task, source, method.opening(task))[0])

    def prepare(self, model: Conditioned) -> Decoding:
        method, task, net, prompt, memory, _ = model
        vocabulary = task.vocabulary
        source, opening = split_opening(task, prompt.source, method.opening(task))
        forbidden = [token for token in vocabulary.control if token != vocabulary.eos]
        head = vocabulary_head.forbid(net.head(), task.stock.forbidden if task.stock else forbidden)

        given = opening.shape[1]
        prefix = prompt.given
        fixed = Tokens(jnp.concatenate([opening, prefix.ids], axis=1), given + prefix.length)
        positions = task.stock.positions if task.stock else jnp.iinfo(jnp.int32).max
        num_steps = max(1, min(task.room + 1, positions - given))
        # Of the opening, only the decoder's first token is not new.
        new_tokens = jnp.ravel(
            cap(given - 1 + cap(num_steps, self.most_tokens()), self.max_new_tokens)
        )
        longest = jnp.ravel(cap(positions, self.max_length)) - source.length * task.continues_source
        end = jnp.minimum(1 + prefix.length + new_tokens, longest)
        if task.shared_positions:
            end = jnp.minimum(end, task.shared_positions - source.length)
        end = jnp.clip(end, given + 1, given + num_steps)
        return Decoding(method, task, net, memory, head, source, opening, fixed, num_steps, end)

    def check(self) -> None:
        TokenChoice.check(self)
        self.require_not_negative("steps", "min_length", "max_length", "max_new_tokens")
        self.require_not_negative("no_repeat_ngram_size")
        require(self.repetition_penalty > 0, "repetition_penalty must be above 0.")
        check_one_limit(self.max_length, self.max_new_tokens)


def split_opening(task: Task, source: Tokens, opening: Sequence[int]) -> tuple[Tokens, Ids]:
    """Returns what the network encodes, and the tokens that its decoder is given.

    With an empty `opening` it is given the source's last token, or for an empty source the token
    that a decoder starts from.
    """
    if opening:
        return source, jnp.tile(jnp.array(opening, jnp.int32), (len(source.ids), 1))
    after_start = token_rows.prepend(task.decoder_start, source).ids
    last = jnp.take_along_axis(after_start, source.length[:, None], axis=1)
    return source._replace(length=jnp.maximum(source.length - 1, 0)), last


def after_source(source: Tokens, ids: Ids) -> Int[Array, "batch source+length"]:
    """Returns the source and `ids` as one text. The source's padding goes in front, as −1."""
    width = source.ids.shape[1]
    columns = jnp.arange(width) - (width - source.length[:, None])
    moved = jnp.take_along_axis(source.ids, jnp.maximum(columns, 0), axis=1)
    return jnp.concatenate([jnp.where(columns >= 0, moved, -1), ids], axis=1)
