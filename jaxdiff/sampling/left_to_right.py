"""Ancestral sampling from left to right, y_i ~ p(· | y_<i), with a key-value cache.

Beam search and verified decoding share its `Decoding`, and so its opening, its rules and its end.
A place is an index into a row of `ids`, which holds the opening and then what is written.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxdiff.ops import vocabulary_head
from jaxdiff.sampling import rules
from jaxdiff.sampling.numbers import is_on, limited
from jaxdiff.sampling.rules import Logits, Places, Rules
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import (
    Cache,
    Count,
    Head,
    Keys,
    Memory,
    Network,
    Output,
    Prompt,
    Sampler,
    Task,
    Tokens,
)
from jaxdiff.utils import token_rows

Ids = Int[Array, "batch length"]
Lengths = Int[Array, "batch"]


class Decoding(NamedTuple):
    """What stays the same from step to step."""

    task: Task
    net: Network
    memory: Memory
    head: Head
    rules: Rules
    source: Tokens  # what was encoded
    opening: Int[Array, "batch given"]  # the tokens that are given, and not predicted
    fixed: Tokens  # the opening, and then the prefix with which the text must begin
    num_steps: int  # the most tokens that any row writes
    end: Lengths  # the first place that a row may not fill

    @property
    def given(self) -> int:
        """The length of the opening."""
        return self.opening.shape[1]

    @property
    def forces_end(self) -> bool:
        """Whether a row's last place always takes the end token."""
        return self.task.stock is not None and self.task.stock.forces_end

    @property
    def ends(self) -> Int[Array, "ends"]:
        """The tokens that end a text."""
        others = self.task.stock.other_ends if self.task.stock else ()
        return jnp.array([self.task.vocabulary.eos, *others])


class State(NamedTuple):
    """The cache holds all but the last of the tokens so far."""

    ids: Ids
    length: Lengths
    cache: Cache


def split_opening(task: Task, source: Tokens, opening: Sequence[int]) -> tuple[Tokens, Ids]:
    """What the network encodes, and the tokens that its decoder is given.

    With an empty `opening` it is given the source's last token, or for an empty source the token
    that a decoder starts from.
    """
    if opening:
        return source, jnp.tile(jnp.array(opening, jnp.int32), (len(source.ids), 1))
    after_start = token_rows.prepend(task.decoder_start, source).ids
    last = jnp.take_along_axis(after_start, source.length[:, None], axis=1)
    return source._replace(length=jnp.maximum(source.length - 1, 0)), last


def start(
    task: Task,
    net: Network,
    prompt: Prompt,
    opening: Sequence[int],
    rules: Rules = Rules(),  # noqa: B008 (frozen)
    steps: Count = 0,
    copies: int = 1,
) -> Decoding:
    """Encodes the source, for `copies` rows each. `steps` limits the new tokens, unless 0."""
    vocabulary = task.vocabulary
    source, given = split_opening(task, prompt.source, opening)
    rows = net.encode(source), source, given, prompt.given
    memory, source, given, prefix = token_rows.repeat_rows(rows, copies)
    forbidden = [token for token in vocabulary.control if token != vocabulary.eos]
    head = vocabulary_head.forbid(net.head(), task.stock.forbidden if task.stock else forbidden)

    num_given = given.shape[1]
    fixed = Tokens(jnp.concatenate([given, prefix.ids], axis=1), num_given + prefix.length)
    positions = task.stock.positions if task.stock else jnp.iinfo(jnp.int32).max
    num_steps = max(1, min(task.room + 1, positions - num_given))
    # Of the opening, only the decoder's first token is not new.
    new_tokens = limited(num_given - 1 + limited(num_steps, steps), rules.max_new_tokens)
    longest = limited(positions, rules.max_length) - counted(task, source)
    end = jnp.minimum(1 + prefix.length + new_tokens, longest)
    end = jnp.clip(end, num_given + 1, num_given + num_steps)
    return Decoding(task, net, memory, head, rules, source, given, fixed, num_steps, end)


def sampler(decoding: Decoding, choice: TokenChoice) -> Sampler:
    """Stops once every row has its `</s>`."""
    return Sampler(
        steps=decoding.num_steps,
        init=functools.partial(init, decoding),
        step=functools.partial(step, decoding, choice),
        finish=lambda state: read_output(decoding, state.ids),
        done=lambda state: has_stopped(decoding, state.ids, state.length),
        so_far=lambda state: (
            read_output(decoding, state.ids).tokens,
            settled_tokens(decoding, state.ids, state.length),
        ),
    )


def init(decoding: Decoding) -> State:
    """Nothing but the opening."""
    length = jnp.full_like(decoding.end, decoding.given)
    return State(first_ids(decoding), length, first_cache(decoding))


def step(
    decoding: Decoding, choice: TokenChoice, state: State, index: Int[Array, ""], keys: Keys
) -> State:
    """Reads the last token, and chooses the one after it."""
    place = decoding.given + index
    hidden, cache = decoding.net.extend(
        decoding.memory, state.cache, state.ids[:, place - 1], place - 1
    )
    if decoding.rules.changes_logits or decoding.forces_end:
        logits = vocabulary_head.logits(hidden[:, None], decoding.head)
        token = choice.pick(keys, ruled(decoding, state.ids, state.length[:, None], logits)[:, 0])
    else:
        token = choice.choose(keys, hidden, decoding.head)
    token = or_fixed(decoding, state.length[:, None], token[:, None])[:, 0]
    return State(state.ids.at[:, place].set(token), state.length + 1, cache)


def or_fixed(decoding: Decoding, places: Places, tokens: Places) -> Places:
    """`tokens`, except at those of their `places` that the opening and the prefix take."""
    ids, length = decoding.fixed
    own = jnp.take_along_axis(ids, places, axis=1, mode="clip")
    return jnp.where(places < length[:, None], own, tokens)


def first_ids(decoding: Decoding, spare: int = 0) -> Ids:
    """The opening, and padding for the text and for `spare` more places."""
    columns = 0, decoding.num_steps + spare
    pad = decoding.task.vocabulary.pad
    return jnp.pad(decoding.opening, ((0, 0), columns), constant_values=pad)


def first_cache(decoding: Decoding) -> Cache:
    """The cache once all but the last token of the opening have been read."""
    cache = decoding.net.start_cache(decoding.memory, decoding.given + decoding.num_steps - 1)
    for place in range(decoding.given - 1):
        token = decoding.opening[:, place]
        _, cache = decoding.net.extend(decoding.memory, cache, token, jnp.int32(place))
    return cache


def counted(task: Task, source: Tokens) -> Lengths:
    """How many tokens before the opening are part of the text, as far as the rules go."""
    return source.length * task.continues_source


def after_source(source: Tokens, ids: Ids) -> Int[Array, "batch source+length"]:
    """The source and `ids` as one text. The source's padding goes in front, as −1."""
    width = source.ids.shape[1]
    columns = jnp.arange(width) - (width - source.length[:, None])
    moved = jnp.take_along_axis(source.ids, jnp.maximum(columns, 0), axis=1)
    return jnp.concatenate([jnp.where(columns >= 0, moved, -1), ids], axis=1)


def ruled(decoding: Decoding, ids: Ids, places: Places, logits: Logits) -> Logits:
    """The logits for each of `places`, under the rules on the tokens of `ids` before it."""
    task = decoding.task
    end_token = task.vocabulary.eos
    text = after_source(decoding.source, ids) if task.continues_source else ids
    in_text = places + text.shape[1] - ids.shape[1]
    if is_on(penalty := decoding.rules.repetition_penalty, off=1):
        logits = rules.with_penalty(logits, text, in_text, penalty)
    if size := decoding.rules.no_repeat_ngram_size:
        logits = rules.without_repeats(logits, text, in_text, size)
    if is_on(min_length := decoding.rules.min_length):
        lengths = counted(task, decoding.source)[:, None] + places
        logits = rules.without_early_end(logits, lengths, min_length, decoding.ends)
    if decoding.forces_end:
        logits = rules.with_forced_end(logits, places == decoding.end[:, None] - 1, end_token)
    return logits


def written(decoding: Decoding, ids: Ids, length: Lengths) -> Bool[Array, "batch length"]:
    """The places after the opening, among each row's first `length`."""
    places = jnp.arange(ids.shape[1])
    return (places >= decoding.given) & (places < jnp.minimum(length, decoding.end)[:, None])


def has_stopped(decoding: Decoding, ids: Ids, length: Lengths) -> Bool[Array, "batch"]:
    """Whether a row's first `length` tokens hold the end token, or fill it."""
    is_end = written(decoding, ids, length) & jnp.isin(ids, decoding.ends)
    return is_end.any(axis=1) | (length >= decoding.end)


def settled_tokens(decoding: Decoding, ids: Ids, length: Lengths) -> Lengths:
    """How many tokens of text each row's first `length` places hold."""
    settled = jnp.where(written(decoding, ids, length), ids, decoding.task.vocabulary.pad)
    return read_output(decoding, settled).tokens.length


def read_output(decoding: Decoding, ids: Ids) -> Output:
    """The text before the first `</s>`. It is unfinished if there is none, or that was forced."""
    vocabulary = decoding.task.vocabulary
    ids = jnp.where(jnp.isin(ids, decoding.ends), vocabulary.eos, ids)
    text = jnp.where(written(decoding, ids, decoding.end), ids, vocabulary.pad)
    is_chosen = written(decoding, ids, decoding.end - decoding.forces_end)
    has_ended = (is_chosen & (ids == vocabulary.eos)).any(axis=1)
    return Output(token_rows.read_text(text, vocabulary), unfinished=~has_ended)
