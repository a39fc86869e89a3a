"""`sampler=verified`: the text of left-to-right decoding, several tokens a pass.

A pass reads the last settled token and k drafts, d_1 … d_k, and chooses a token c_i after each.
The drafts are accepted for as long as d_i = c_{i−1}, and so is the choice after the last of those
(Stern et al., 2018). Each choice has the prefix, the rules and the random key that it would have
in its turn, so drafts decide how many passes a text takes, and nothing else.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import mask_groups
from jaxdiff.ops import skipping, vocabulary_head
from jaxdiff.ops.attention import write_rows
from jaxdiff.sampling import left_to_right
from jaxdiff.sampling.left_to_right import Decoding, Ids, Lengths
from jaxdiff.sampling.rules import Logits, Places
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import Cache, Hidden, Keys, Mask, Sampler, Tokens
from jaxdiff.utils import token_rows

Window = Int[Array, "batch window"]


class Drafting(NamedTuple):
    """Where drafts come from."""

    window: int
    masks: int  # after each token that a pass reads, for the network's own guesses
    mask: int
    # From the ids, how many of them are settled, and the logits of the masks after the last token
    # that was accepted: a draft for each of the next `window` places, and how many of them are
    # expected to be accepted.
    draft: Callable[[Ids, Lengths, Logits], tuple[Window, Float[Array, "batch"]]]
    least_promise: float = 0.0  # A pass leaves out drafts of which fewer are expected to stand.


class State(NamedTuple):
    """Each row stands at a place of its own. The cache holds all settled tokens but the last."""

    ids: Ids  # the settled tokens, and then the drafts
    length: Lengths  # of the settled ones
    cache: Cache
    promise: Float[Array, "batch"]  # the drafts that are expected to be accepted


def sampler(decoding: Decoding, choice: TokenChoice, drafting: Drafting) -> Sampler:
    """Every pass settles a token at least, of the opening or of the text."""
    return Sampler(
        steps=decoding.given - 1 + decoding.num_steps,
        init=functools.partial(init, decoding, drafting),
        step=functools.partial(step, decoding, choice, drafting),
        finish=lambda state: left_to_right.read_output(decoding, state.ids),
        done=functools.partial(is_done, decoding),
        draft=functools.partial(with_drafts, decoding, drafting.window),
        same_keys=True,
        so_far=lambda state: (
            with_drafts(decoding, drafting.window, state),
            left_to_right.settled_tokens(decoding, state.ids, state.length),
        ),
    )


def init(decoding: Decoding, drafting: Drafting) -> State:
    """The rest of the opening and the prefix are drafted, and always accepted."""
    ids = left_to_right.first_ids(decoding, spare=drafting.window + 1)
    length = jnp.ones_like(decoding.end)
    cache = decoding.net.start_cache(decoding.memory, cache_slots(decoding, drafting))
    no_guesses = jnp.zeros((len(ids), 0, decoding.head.bias.size))
    drafts, promise = drafting.draft(ids, length, no_guesses)
    return State(write_rows(ids, drafts, length, axis=1), length, cache, promise)


def cache_slots(decoding: Decoding, drafting: Drafting) -> int:
    """Enough for the widest pass at the last place."""
    tokens_a_pass = (drafting.window + 1) * (drafting.masks + 1)
    return decoding.given + decoding.num_steps + tokens_a_pass - 2


def step(
    decoding: Decoding,
    choice: TokenChoice,
    drafting: Drafting,
    state: State,
    _: Int[Array, ""],
    keys: Keys,
) -> State:
    """One pass, with the drafts if they promise to repay the wider pass."""
    with_all = functools.partial(verify, decoding, choice, drafting, drafting.window + 1)
    if not drafting.least_promise:
        return with_all(state, keys)
    with_none = functools.partial(verify, decoding, choice, drafting, 1)
    promise = state.promise.mean(where=~is_done(decoding, state))
    is_wide = (promise >= drafting.least_promise).astype(int)
    # Loops of one turn or none: a branch would copy the whole cache.
    state = jax.lax.fori_loop(0, is_wide, lambda _, state: with_all(state, keys), state)
    return jax.lax.fori_loop(is_wide, 1, lambda _, state: with_none(state, keys), state)


def verify(
    decoding: Decoding,
    choice: TokenChoice,
    drafting: Drafting,
    count: int,
    state: State,
    keys: Keys,
) -> State:
    """Chooses after `count` tokens, accepts the drafts that were right, and drafts again."""
    hidden, cache = read_window(decoding, drafting, count, state)
    logits = vocabulary_head.logits(hidden, decoding.head)

    places = state.length[:, None] + jnp.arange(count)
    drafts = jnp.take_along_axis(state.ids, places, axis=1)
    ruled = left_to_right.ruled(decoding, state.ids, places, logits[:, :count])
    chosen = choose(decoding, choice, keys, ruled, places, drafts)
    accepted = jnp.cumprod(chosen[:, :-1] == drafts[:, :-1], axis=1).sum(axis=1)

    ids = write_rows(state.ids, chosen, state.length, axis=1)
    length = jnp.minimum(state.length + accepted + 1, decoding.end)
    group = count + accepted[:, None] * drafting.masks + jnp.arange(drafting.masks)
    guesses = jnp.take_along_axis(logits, group[..., None], axis=1)
    drafts, promise = drafting.draft(ids, length, guesses)
    ids = write_rows(ids, drafts, length, axis=1)

    was_done = is_done(decoding, state)
    ids = jnp.where(was_done[:, None], state.ids, ids)
    return State(ids, jnp.where(was_done, state.length, length), cache, promise)


def read_window(
    decoding: Decoding, drafting: Drafting, count: int, state: State
) -> tuple[Hidden, Cache]:
    """The states of the last settled token, of the drafts, and of the masks after each."""
    offsets, visible = mask_groups.layout(count, drafting.masks)
    # Nothing is chosen after the last place, so no position need go past the one before it.
    last_read = decoding.end[:, None] - 2
    first = jnp.minimum(state.length[:, None] - 1, last_read)
    tokens = jnp.take_along_axis(state.ids, first + jnp.arange(count), axis=1)
    tokens = mask_groups.with_masks(tokens, drafting.masks, drafting.mask)
    positions = jnp.minimum(first + offsets, last_read)
    slots = cache_slots(decoding, drafting)
    call = mask_groups.reading_windows(decoding.net)
    return call(decoding.memory, tokens, positions, cache_mask(visible, first, slots), state.cache)


def cache_mask(
    visible: Bool[np.ndarray, "tokens tokens"], first: Int[Array, "batch 1"], slots: int
) -> Mask:
    """Tokens in the slots from `first` on see all slots before, and each other as in `visible`."""
    seen = jnp.pad(visible, ((0, 0), (1, 1)), constant_values=((False, False), (True, False)))
    columns = jnp.clip(jnp.arange(slots) - first + 1, 0, len(visible) + 1)
    return seen[:, columns].swapaxes(0, 1)


def choose(
    decoding: Decoding,
    choice: TokenChoice,
    keys: Keys,
    logits: Logits,
    places: Places,
    drafts: Int[Array, "batch places"],
) -> Int[Array, "batch places"]:
    """The token for each place. Past a row's first wrong draft it may mean nothing."""

    def at(column: Int[Array, ""]) -> Int[Array, "batch"]:
        place = places[:, column]
        index = place - decoding.given
        # This is the key that the driver gives step `index` of plain decoding.
        token = choice.pick(jax.vmap(jax.random.fold_in)(keys, index), logits[:, column])
        return left_to_right.or_fixed(decoding, place[:, None], token[:, None])[:, 0]

    if choice.greedy:
        return left_to_right.or_fixed(decoding, places, vocabulary_head.likeliest(logits))
    return skipping.choose_while_equal(at, drafts)


def is_done(decoding: Decoding, state: State) -> Bool[Array, "batch"]:
    """Whether the settled tokens make a whole text."""
    return left_to_right.has_stopped(decoding, state.ids, state.length)


def with_drafts(decoding: Decoding, window: int, state: State) -> Tokens:
    """For replays: the settled text, and the next pass's drafts up to the first that is none."""
    vocabulary = decoding.task.vocabulary
    is_shown = left_to_right.written(decoding, state.ids, state.length + window)
    is_shown &= jnp.cumsum(is_shown & (state.ids == vocabulary.pad), axis=1) == 0
    return token_rows.read_text(jnp.where(is_shown, state.ids, vocabulary.pad), vocabulary)
