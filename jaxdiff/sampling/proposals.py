"""The tokens that `sampler=verified` proposes: where they come from, and how sources combine."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.attention import write_rows
from jaxdiff.sampling import lookup, phrases
from jaxdiff.sampling.left_to_right import Decoding, Ids, Lengths, after_source
from jaxdiff.sampling.rules import Logits

PerRow = Float[Array, "batch"]
Proposal = tuple[Int[Array, "batch"], PerRow]  # a token, and the chance that it is accepted


class Guessing(NamedTuple):
    """How a network guesses ahead."""

    mask: int  # the token that it reads in place of those to come
    masks: int = 2  # how many in a row
    is_trained: bool = False  # whether it has been taught to, which makes the masks worth reading


class _Proposed(NamedTuple):
    number: Int[Array, ""]
    text: Ids
    chance: PerRow  # that all so far are accepted
    expected_accepted: PerRow


class Proposer(NamedTuple):
    """Proposes `window` tokens, by look-up, from phrases and from the network's own guesses."""

    window: int
    masks: int  # after each token that a pass reads, for the network's guesses
    mask: int
    looks_up: bool = False
    table: phrases.Table | None = None
    least_accepted: float = 0.0  # Proposals of which fewer are expected to stand are not read.

    def propose(
        self, model: Decoding, ids: Ids, length: Lengths, guesses: Logits
    ) -> tuple[Int[Array, "batch window"], PerRow]:
        """Returns tokens for the places from `length` on, and how many are expected to stand.

        That number is Σ_i Π_{j≤i} chance_j. `guesses` are the logits of the masks after the last
        accepted token. Proposing stops once no row can reach `least_accepted`.
        """
        window = self.window
        pad = model.task.vocabulary.pad
        nothing = jnp.full_like(length, pad), jnp.zeros(len(length))
        unguessed = (0, 0), (0, window + 1 - guesses.shape[1])
        guessed = jnp.pad(vocabulary_head.likeliest(guesses), unguessed)
        log_chances = guesses.max(axis=2) - jax.nn.logsumexp(guesses, axis=2)
        chances = jnp.pad(jnp.exp(log_chances), unguessed)
        text = after_source(model.source, ids)
        start = text.shape[1] - ids.shape[1]

        def is_worth_going_on(so_far: _Proposed) -> Array:
            reachable = so_far.expected_accepted + so_far.chance * (window - so_far.number)
            return (so_far.number < window) & (reachable.max() >= self.least_accepted)

        def propose_one(so_far: _Proposed) -> _Proposed:
            count, text, chance, expected = so_far
            place = length + count
            proposals = [nothing, (guessed[:, count], chances[:, count])]
            if self.looks_up:
                proposals.append(lookup.propose(text, start + place))
            if self.table is not None:
                proposals.append(phrases.propose(self.table, text[:, start:], place))
            token, own_chance = likeliest_of(proposals)
            token = model.or_fixed(place[:, None], token[:, None])
            chance *= jnp.where(place < model.fixed.length, 1.0, own_chance)
            text = write_rows(text, token, start + place, axis=1)
            return _Proposed(count + 1, text, chance, expected + chance)

        none = _Proposed(jnp.int32(0), text, jnp.ones(len(ids)), jnp.zeros(len(ids)))
        count, text, _, expected = jax.lax.while_loop(is_worth_going_on, propose_one, none)
        tokens = jnp.take_along_axis(text, start + length[:, None] + jnp.arange(window), axis=1)
        return jnp.where(jnp.arange(window) < count, tokens, pad), expected


def likeliest_of(proposals: Sequence[Proposal]) -> Proposal:
    """Returns argmax_t 1 − Π_{sources that propose t} (1 − chance). The first wins a tie."""
    tokens, chances = (jnp.stack(each, axis=1) for each in zip(*proposals, strict=True))
    agrees = tokens[:, :, None] == tokens[:, None]
    all_wrong = jnp.where(agrees, 1 - chances[:, None], 1.0).prod(axis=2)
    best = jnp.take_along_axis(tokens, all_wrong.argmin(axis=1, keepdims=True), axis=1)[:, 0]
    return best, 1 - all_wrong.min(axis=1)
