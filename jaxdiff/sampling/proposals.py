"""The tokens that speculative decoding proposes: where they come from, and how sources combine."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.ops.attention import write_rows
from jaxdiff.sampling import lookup, phrases
from jaxdiff.sampling.guesses import Guesses
from jaxdiff.sampling.left_to_right import Decoding, Ids, Lengths, after_source
from jaxdiff.types import TIMED_TOKENS

PerRow = Float[Array, "batch"]
Proposal = tuple[Int[Array, "batch"], PerRow]  # a token, and the chance that it is accepted

_LEAST_CHANCE = 0.1  # below which no further proposal pays
_MEMORY = 0.9  # of a Record, from one proposal to the next


class Guessing(NamedTuple):
    """How a network guesses ahead."""

    mask: int  # the token that it reads in place of those to come
    masks: int = 2  # how many in a row
    is_trained: bool = False  # whether it has been taught to, which makes the masks worth reading


class Record(NamedTuple):
    """How a row's first proposals have fared, with more weight on the recent ones."""

    right: PerRow
    expected: PerRow  # the sum of their chances

    def after(self, is_right: Bool[Array, "batch"], chance: PerRow) -> "Record":
        """Returns the record with one more proposal, if there was any."""
        kept = jnp.where(chance > 0, _MEMORY, 1.0)
        return Record(kept * self.right + is_right, kept * self.expected + chance)

    def corrected(self, chance: PerRow) -> PerRow:
        """Scales a source's odds by how often this row's proposals were right, and wrong."""
        count = 1 / (1 - _MEMORY)
        if_right = chance * (self.right + 1) / (self.expected + 1)
        if_wrong = (1 - chance) * (count - self.right + 1) / (count - self.expected + 1)
        return if_right / (if_right + if_wrong)


class Proposals(NamedTuple):
    """For the places after the settled tokens."""

    tokens: Int[Array, "batch window"]
    to_read: Int[Array, "batch"]  # how many of them the next pass reads
    first_chance: PerRow  # as its source gave it


class _Proposed(NamedTuple):
    number: Int[Array, ""]
    text: Ids
    chances: Float[Array, "batch window+1"]  # that all of the first i are accepted
    first_chance: PerRow


class Proposer(NamedTuple):
    """Proposes `window` tokens, by look-up, from phrases and from the network's own guesses."""

    window: int
    masks: int  # after each token that a pass reads, for the network's guesses
    mask: int
    looks_up: bool = False
    table: phrases.Table | None = None
    pass_costs: Float[Array, "timed"] | None = None  # With them, only proposals that pay are read.
    drafted: int = 0  # how many tokens a drafter guesses, whose guesses replace the network's own
    in_order: bool = False  # whether each of the network's guesses depends on the one before it

    def propose(
        self, model: Decoding, ids: Ids, length: Lengths, guesses: Guesses, record: Record
    ) -> Proposals:
        """Returns the likeliest of the sources' proposals at each place, in turn."""
        window = self.window
        pad = model.task.vocabulary.pad
        nothing = jnp.full_like(length, pad), jnp.zeros(len(length))
        unguessed = (0, 0), (0, window + 1 - guesses.tokens.shape[1])
        guessed, guess_chances = (jnp.pad(x, unguessed) for x in guesses)
        text = after_source(model.source, ids)
        start = text.shape[1] - ids.shape[1]

        def is_worth_going_on(so_far: _Proposed) -> Array:
            is_likely = so_far.chances[:, so_far.number].max() >= _LEAST_CHANCE
            return (so_far.number < window) & (is_likely | (self.pass_costs is None))

        def propose_one(so_far: _Proposed) -> _Proposed:
            count, text, chances, first_chance = so_far
            place = length + count
            proposals = [nothing, (guessed[:, count], guess_chances[:, count])]
            if self.looks_up:
                proposals.append(lookup.propose(text, start + place))
            if self.table is not None:
                proposals.append(phrases.propose(self.table, text[:, start:], place))
            token, chance = likeliest_of(proposals)
            token = model.or_fixed(place[:, None], token[:, None])
            chance = jnp.where(place < model.fixed.length, 1.0, chance)
            chances = chances.at[:, count + 1].set(chances[:, count] * record.corrected(chance))
            text = write_rows(text, token, start + place, axis=1)
            return _Proposed(count + 1, text, chances, jnp.where(count == 0, chance, first_chance))

        certain = jnp.zeros((len(ids), window + 1)).at[:, 0].set(1.0)
        none = _Proposed(jnp.int32(0), text, certain, jnp.zeros(len(ids)))
        made, text, chances, first = jax.lax.while_loop(is_worth_going_on, propose_one, none)
        tokens = jnp.take_along_axis(text, start + length[:, None] + jnp.arange(window), axis=1)
        tokens = jnp.where(jnp.arange(window) < made, tokens, pad)
        if self.pass_costs is None:
            return Proposals(tokens, jnp.full_like(length, window), first)
        return Proposals(tokens, worth_reading(chances, self.pass_costs), first)


def worth_reading(
    chances: Float[Array, "batch window+1"], pass_costs: Float[Array, "timed"]
) -> Int[Array, "batch"]:
    """Returns argmax_k Σ_{i≤k} chance_i / cost(k + 1), for the most tokens a second.

    `chances` are those of the first i proposals all being accepted. A row reckons that the others
    of its batch read as many as it does.
    """
    rows, places = chances.shape
    tokens = rows * jnp.arange(1.0, places + 1)
    costs = jnp.interp(tokens, jnp.array(TIMED_TOKENS, float), pass_costs, right="extrapolate")
    return (chances.cumsum(axis=1) / costs).argmax(axis=1)


def likeliest_of(proposals: Sequence[Proposal]) -> Proposal:
    """Returns argmax_t 1 − Π_{sources that propose t} (1 − chance). The first wins a tie."""
    tokens, chances = (jnp.stack(each, axis=1) for each in zip(*proposals, strict=True))
    agrees = tokens[:, :, None] == tokens[:, None]
    all_wrong = jnp.where(agrees, 1 - chances[:, None], 1.0).prod(axis=2)
    best = jnp.take_along_axis(tokens, all_wrong.argmin(axis=1, keepdims=True), axis=1)[:, 0]
    return best, 1 - all_wrong.min(axis=1)
