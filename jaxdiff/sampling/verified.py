"""`sampler=verified`: the text of left-to-right decoding, several tokens a pass.

A pass reads the last settled token and k proposed ones, d_1 … d_k, and chooses a token c_i after
each. Proposals are accepted for as long as d_i = c_{i−1}, and so is the choice after the last of
those (Stern et al., 2018). Each choice has the prefix, the rules and the random key that it would
have in its turn, so proposals decide how many passes a text takes, and nothing else.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import mask_groups
from jaxdiff.errors import require, require_choice
from jaxdiff.ops import skipping, tuned, vocabulary_head
from jaxdiff.ops.attention import write_rows
from jaxdiff.sampling import phrases
from jaxdiff.sampling.base import Conditioned
from jaxdiff.sampling.canvas import check_lengths
from jaxdiff.sampling.left_to_right import Decoding, Ids, LeftToRight, Lengths, Scores, with_tokens
from jaxdiff.sampling.proposals import Guessing, Proposer
from jaxdiff.sampling.rules import Logits, Places
from jaxdiff.sampling.token_choice import is_on
from jaxdiff.types import Cache, Hidden, Index, Keys, Mask, Sampler, Tokens
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold

SOURCES = ("lookup", "phrases", "own")


class VerifiedState(NamedTuple):
    """Each row stands at a place of its own. The cache holds all settled tokens but the last."""

    ids: Ids  # the settled tokens, and then the proposed ones
    length: Lengths  # of the settled ones
    cache: Cache
    expected_accepted: Float[Array, "batch"]
    log_probabilities: Scores  # of the settled tokens


@dataclass(frozen=True)
class Verified(LeftToRight):
    """Speculative decoding. Its two options change the number of passes, and never the text."""

    window: int = -1  # how many proposals a pass reads; -1 suits the device and the batch
    drafts: str = "auto"  # their SOURCES, joined by commas, or `none`; `auto` takes all that pay

    same_keys: ClassVar[bool] = True

    def init(self, model: Decoding) -> VerifiedState:
        proposer = self.proposer(model)
        ids = model.first_ids(spare=proposer.window + 1)
        length = jnp.ones_like(model.end)  # The rest of the opening is proposed, and accepted.
        cache = model.net.start_cache(model.memory, cache_slots(model, proposer))
        no_guesses = jnp.zeros((len(ids), 0, model.head.bias.size))
        proposed, expected = proposer.propose(model, ids, length, no_guesses)
        ids = write_rows(ids, proposed, length, axis=1)
        return VerifiedState(ids, length, cache, expected, jnp.zeros(ids.shape))

    def step(self, model: Decoding, state: VerifiedState, index: Index, keys: Keys) -> Any:
        """Takes a pass, which reads the proposals if enough of them are expected to stand."""
        proposer = self.proposer(model)

        def wide(_: Any, state: VerifiedState) -> VerifiedState:
            return self.verify(model, proposer, proposer.window + 1, state, keys)

        def narrow(_: Any, state: VerifiedState) -> VerifiedState:
            return self.verify(model, proposer, 1, state, keys)

        if not proposer.least_accepted:
            return wide(0, state)
        expected = state.expected_accepted.mean(where=~self.done(model, state))
        is_wide = (expected >= proposer.least_accepted).astype(int)
        # Loops of one turn or none: a branch would copy the whole cache.
        return jax.lax.fori_loop(is_wide, 1, narrow, jax.lax.fori_loop(0, is_wide, wide, state))

    def verify(
        self, model: Decoding, proposer: Proposer, count: int, state: VerifiedState, keys: Keys
    ) -> VerifiedState:
        """Chooses after `count` tokens, accepts the proposals that were right, and proposes on."""
        hidden, cache = read_window(model, proposer, count, state)
        logits = vocabulary_head.logits(hidden, model.head)

        places = state.length[:, None] + jnp.arange(count)
        proposed = jnp.take_along_axis(state.ids, places, axis=1)
        ruled = self.apply_rules(model, state.ids, places, logits[:, :count])
        chosen = self.choose_at(model, keys, ruled, places, proposed)
        accepted = jnp.cumprod(chosen[:, :-1] == proposed[:, :-1], axis=1).sum(axis=1)

        ids, scores = with_tokens(state, state.length, chosen, logits[:, :count])
        length = jnp.minimum(state.length + accepted + 1, model.end)
        group = count + accepted[:, None] * proposer.masks + jnp.arange(proposer.masks)
        guesses = jnp.take_along_axis(logits, group[..., None], axis=1)
        proposed, expected = proposer.propose(model, ids, length, guesses)
        ids = write_rows(ids, proposed, length, axis=1)

        was_done = self.done(model, state)
        ids = jnp.where(was_done[:, None], state.ids, ids)
        scores = jnp.where(was_done[:, None], state.log_probabilities, scores)
        length = jnp.where(was_done, state.length, length)
        return VerifiedState(ids, length, cache, expected, scores)

    def choose_at(
        self, model: Decoding, keys: Keys, logits: Logits, places: Places, proposed: Places
    ) -> Places:
        """Returns the token for each place. Past a first wrong proposal it may mean nothing."""

        def at(column: Int[Array, ""]) -> Int[Array, "batch"]:
            place = places[:, column]
            # This is the key that the driver gives that step of plain decoding.
            token = self.pick(fold(keys, place - model.opening_length), logits[:, column])
            return model.or_fixed(place[:, None], token[:, None])[:, 0]

        if self.greedy:
            return model.or_fixed(places, vocabulary_head.likeliest(logits))
        return skipping.choose_while_equal(at, proposed)

    def proposer(self, model: Decoding) -> Proposer:
        """Returns the sources and the window that the options ask for, or that suit the device."""
        task = model.task
        rows = len(model.end)
        guessing: Guessing | None = model.method.guessing(task)
        sources = self.named_sources
        if self.drafts == "auto":
            guesses = bool(guessing and guessing.is_trained) and tuned.affords_masks(rows)
            sources = ["lookup", *["phrases"] * bool(task.phrases), *["own"] * guesses]
        require(
            task.phrases or "phrases" not in sources,
            "This model has no common phrases to draft from. Training collects them in the "
            "workdir, and an export holds none.",
        )
        require(
            guessing or "own" not in sources,
            "A left-to-right model has no guesses of its own to draft from. configs/drafter.py "
            "teaches it some.",
        )
        masks = guessing.masks if guessing and "own" in sources else 0
        window = self.window
        if window < 0:
            window = tuned.draft_window(rows, masks, model.head.is_int8)
        window = min(window, model.opening_length + model.num_steps - 2)
        if not {"lookup", "phrases"} & set(sources):
            window = min(window, masks)
        # A model that goes on from a prompt may copy it, or write at length with nothing to find.
        adapts = self.window < 0 and window > 0 and not masks and not task.opening
        return Proposer(
            window=window,
            masks=min(masks, window),
            mask=guessing.mask if guessing else task.vocabulary.pad,
            looks_up="lookup" in sources,
            table=phrases.table(task.phrases) if "phrases" in sources else None,
            least_accepted=tuned.least_accepted() if adapts else 0.0,
        )

    @property
    def named_sources(self) -> list[str]:
        """The sources that `drafts` lists."""
        names = [name.strip() for name in self.drafts.split(",")]
        return [] if self.drafts in ("auto", "none") else names

    def preview(self, model: Decoding, state: VerifiedState) -> Tokens:
        """Returns the settled text, and the next pass's proposals up to the first that is none."""
        vocabulary = model.task.vocabulary
        is_shown = model.written(state.ids, state.length + self.proposer(model).window)
        is_shown &= jnp.cumsum(is_shown & (state.ids == vocabulary.pad), axis=1) == 0
        return token_rows.read_text(jnp.where(is_shown, state.ids, vocabulary.pad), vocabulary)

    def max_steps(self, model: Decoding) -> int:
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

    def check(self) -> None:
        super().check()
        require(self.window >= -1, "window must not be negative, except -1 for automatic.")
        for name in self.named_sources:
            require_choice("drafts, unless it is auto or none,", name, SOURCES)


@dataclass(frozen=True)
class VerifiedDenoiser(Verified):
    """`Verified` with the options that it has under `two_step` and `mdm`."""

    def check(self) -> None:
        super().check()
        check_lengths(self.min_length, self.max_length)

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        # On these models `steps` asks for a canvas, and their exports have no other rules.
        lacks = "steps", "max_new_tokens", "no_repeat_ngram_size", "repetition_penalty"
        return {key: x for key, x in super().defaults().items() if key not in lacks}


def cache_slots(model: Decoding, proposer: Proposer) -> int:
    """Returns enough slots for the widest pass at the last place."""
    return model.opening_length + model.num_steps + (proposer.window + 1) * (proposer.masks + 1) - 2


def read_window(
    model: Decoding, proposer: Proposer, count: int, state: VerifiedState
) -> tuple[Hidden, Cache]:
    """Returns the states of the last settled token, the proposals, and the masks after each."""
    offsets, visible = mask_groups.layout(count, proposer.masks)
    # Nothing is chosen after the last place, so no position need go past the one before it.
    last_read = model.end[:, None] - 2
    first = jnp.minimum(state.length[:, None] - 1, last_read)
    tokens = jnp.take_along_axis(state.ids, first + jnp.arange(count), axis=1)
    tokens = mask_groups.with_masks(tokens, proposer.masks, proposer.mask)
    positions = jnp.minimum(first + offsets, last_read)
    mask = cache_mask(visible, first, cache_slots(model, proposer))
    return mask_groups.reading_windows(model.net)(
        model.memory, tokens, positions, mask, state.cache
    )


def cache_mask(
    visible: Bool[np.ndarray, "tokens tokens"], first: Int[Array, "batch 1"], slots: int
) -> Mask:
    """Returns a mask by which tokens from slot `first` on see all slots before, and `visible`."""
    seen = jnp.pad(visible, ((0, 0), (1, 1)), constant_values=((False, False), (True, False)))
    columns = jnp.clip(jnp.arange(slots) - first + 1, 0, len(visible) + 1)
    return seen[:, columns].swapaxes(0, 1)
