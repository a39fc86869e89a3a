"""Speculative decoding with a KV cache: the pass that `verified` and `jacobi` share.

A pass reads the last settled token and k proposed ones, d_1 … d_k, and chooses a token c_i after
each. Proposals are accepted for as long as d_i = c_{i−1}, and so is the choice after the last of
those (Stern et al., 2018). Each choice has the prefix, the rules and the random key that it would
have in its turn. Masks after each token give the network's own proposals for the next pass.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, cast

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import mask_groups
from jaxdiff.ops import skipping, vocabulary_head
from jaxdiff.ops.attention import write_rows
from jaxdiff.sampling import guesses
from jaxdiff.sampling.base import Conditioned
from jaxdiff.sampling.left_to_right import Decoding, Ids, LeftToRight, Lengths, Scores
from jaxdiff.sampling.proposals import Proposals, Proposer, Record
from jaxdiff.sampling.rules import Logits
from jaxdiff.sampling.token_choice import is_on
from jaxdiff.types import (
    Cache,
    Count,
    DraftingNetwork,
    Hidden,
    Index,
    Keys,
    Mask,
    Sampler,
    SkippingNetwork,
    Tokens,
)
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold

# A denoiser's export has no such rules, so on a denoiser these are no options.
NOT_IN_EXPORTS = "max_new_tokens", "no_repeat_ngram_size", "repetition_penalty"


class SpeculativeState(NamedTuple):
    """Each row stands at a place of its own. The cache holds all settled tokens but the last."""

    ids: Ids  # the settled tokens, and then the proposed ones
    length: Lengths  # of the settled ones
    cache: Cache
    log_probabilities: Scores  # of the settled tokens
    proposals: Proposals
    record: Record


@dataclass(frozen=True)
class Speculative(LeftToRight):
    """Checks several proposals a pass. A subclass says where they come from."""

    same_keys: ClassVar[bool] = True

    def init(self, model: Decoding) -> SpeculativeState:
        proposer = self.proposer(model)
        ids = model.first_ids(spare=proposer.window + 1)
        length = jnp.ones_like(model.end)  # The rest of the opening is proposed, and accepted.
        cache = model.net.start_cache(model.memory, cache_slots(model, proposer))
        record = Record(jnp.zeros(len(ids)), jnp.zeros(len(ids)))
        proposals = proposer.propose(model, ids, length, guesses.no_guesses(len(ids)), record)
        ids = write_rows(ids, proposals.tokens, length, axis=1)
        return SpeculativeState(ids, length, cache, jnp.zeros(ids.shape), proposals, record)

    def step(self, model: Decoding, state: SpeculativeState, index: Index, keys: Keys) -> Any:
        """Reads the proposals, accepts those that were right, and proposes on."""
        proposer = self.proposer(model)
        count = proposer.window + 1
        was_done = self.done(model, state)
        # Column i reads proposal i, after the last settled token in column 0.
        is_read = (jnp.arange(count) <= state.proposals.to_read[:, None]) & ~was_done[:, None]
        hidden, logits, cache = read_window(model, proposer, is_read, state)

        drafts = jnp.where(is_read[:, 1:], state.proposals.tokens, -1)
        drafts = jnp.pad(drafts, ((0, 0), (0, 1)), constant_values=-1)

        def choose(column: Int[Array, ""]) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
            place = state.length + column
            # This is the key that the driver gives that step of plain decoding.
            own_keys = fold(keys, place - model.opening_length)
            pick = functools.partial(self.choose_against, model, own_keys, draft=drafts[:, column])
            return self.choose_at(model, pick, state.ids, place[:, None], logits[:, column])

        chosen, scores = skipping.choose_while_equal(choose, drafts)
        accepted = jnp.cumprod((chosen == drafts) & (drafts >= 0), axis=1).sum(axis=1)
        # A first proposal that was not read still shows how good they are.
        was_right = (chosen[:, :1] == state.proposals.tokens[:, :1]).any(axis=1)
        record = state.record.after(was_right, state.proposals.first_chance)

        ids = write_rows(state.ids, chosen, state.length, axis=1)
        scores = write_rows(state.log_probabilities, scores, state.length, axis=1)
        length = jnp.minimum(state.length + accepted + 1, model.end)
        group = count + accepted[:, None] * proposer.masks + jnp.arange(proposer.masks)
        if proposer.drafted:
            guessed, cache = run_drafter(model, proposer.drafted, ids, length, cache)
        elif proposer.in_order:
            at_masks = token_rows.take(hidden, group), token_rows.take(logits, group)
            guessed = guesses.in_order(model, *at_masks, token_rows.take(chosen, accepted[:, None]))
        else:
            guessed = guesses.independent(token_rows.take(logits, group))
        proposals = proposer.propose(model, ids, length, guessed, record)
        ids = write_rows(ids, proposals.tokens, length, axis=1)

        ids = jnp.where(was_done[:, None], state.ids, ids)
        scores = jnp.where(was_done[:, None], state.log_probabilities, scores)
        length = jnp.where(was_done, state.length, length)
        return SpeculativeState(ids, length, cache, scores, proposals, record)

    def abandon(self, model: Decoding, state: SpeculativeState, rows: Bool[Array, "batch"]) -> Any:
        return state._replace(length=jnp.where(rows, model.end, state.length))

    def proposer(self, model: Decoding) -> Proposer:
        """Returns the sources of the proposals, and how many a pass reads."""
        raise NotImplementedError

    def choose_against(
        self,
        model: Decoding,
        keys: Keys,
        logits: Float[Array, "batch vocabulary"],
        draft: Int[Array, "batch"],
    ) -> Int[Array, "batch"]:
        """Returns the token for a place that has this proposal, or −1 for none."""
        return self.pick(keys, logits)

    def preview(self, model: Decoding, state: SpeculativeState) -> Tokens:
        """Returns the settled text, and the next pass's proposals up to the first that is none."""
        vocabulary = model.task.vocabulary
        is_shown = model.written(state.ids, state.length + state.proposals.to_read)
        is_shown &= jnp.cumsum(is_shown & (state.ids == vocabulary.pad), axis=1) == 0
        return token_rows.read_text(jnp.where(is_shown, state.ids, vocabulary.pad), vocabulary)

    def max_steps(self, model: Decoding) -> Count:
        return model.opening_length - 1 + model.num_steps

    def bind(self, model: Conditioned) -> Sampler:
        """A denoiser's lengths count a start and an end token, as they do on its canvas."""
        shift = 0 if model.method.needs.causal else len(model.method.opening(model.task)) - 2
        lengths: dict[str, Any] = {
            name: jnp.maximum(length + shift, 0)
            for name in ("min_length", "max_length")
            if shift and is_on(length := getattr(self, name))
        }
        return LeftToRight.bind(dataclasses.replace(self, **lengths), model)


def cache_slots(model: Decoding, proposer: Proposer) -> int:
    """Returns enough slots for the widest pass at the last place."""
    return model.opening_length + model.num_steps + (proposer.window + 1) * (proposer.masks + 1) - 2


def read_window(
    model: Decoding,
    proposer: Proposer,
    is_read: Bool[Array, "batch count"],
    state: SpeculativeState,
) -> tuple[Hidden, Logits, Cache]:
    """Reads the last settled token, the proposals, and the masks after each."""
    count = is_read.shape[1]
    layout = mask_groups.layout(count, proposer.masks)
    # Nothing is chosen after the last place, so no position need go past the one before it.
    last_read = model.end[:, None] - 2
    first = jnp.minimum(state.length[:, None] - 1, last_read)
    tokens = jnp.take_along_axis(state.ids, first + jnp.arange(count), axis=1)
    tokens = mask_groups.with_masks(tokens, proposer.masks, proposer.mask)
    positions = jnp.minimum(first + layout.offsets, last_read)
    mask = cache_mask(layout.visible[0], first, cache_slots(model, proposer))
    net = mask_groups.reading_windows(model.net)
    head = model.head
    if isinstance(net, SkippingNetwork):
        wanted = jnp.concatenate([is_read, jnp.repeat(is_read, proposer.masks, axis=1)], axis=1)
        mask &= wanted[..., None]
        net = net.only(wanted)
        head = dataclasses.replace(head, packed=net.head().packed)
    hidden, cache = net(model.memory, tokens, positions, mask, state.cache)
    return hidden, vocabulary_head.logits(hidden, head), cache


def run_drafter(
    model: Decoding, masks: int, ids: Ids, length: Lengths, cache: Cache
) -> tuple[guesses.Guesses, Cache]:
    """Returns the drafter's guesses for so many places after the settled tokens, and the cache."""
    net = cast(DraftingNetwork, model.net)
    position = jnp.minimum(length, model.end - 1)[:, None] - 1
    hidden, cache = net.draft(model.memory, cache, token_rows.take(ids, position), position, masks)
    return guesses.independent(vocabulary_head.logits(hidden, model.head)), cache


def cache_mask(
    visible: Bool[Array, "tokens tokens"], first: Int[Array, "batch 1"], slots: int
) -> Mask:
    """Returns a mask by which tokens from slot `first` on see all slots before, and `visible`."""
    seen = jnp.pad(visible, ((0, 0), (1, 1)), constant_values=((False, False), (True, False)))
    columns = jnp.clip(jnp.arange(slots) - first + 1, 0, len(visible) + 1)
    return seen[:, columns].swapaxes(0, 1)
