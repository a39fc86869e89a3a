"""`sampler=verified`: the text of left-to-right decoding, several tokens a pass.

A pass reads the last settled token and k proposed ones, d_1 … d_k, and chooses a token c_i after
each. Proposals are accepted for as long as d_i = c_{i−1}, and so is the choice after the last of
those (Stern et al., 2018). Each choice has the prefix, the rules and the random key that it would
have in its turn, so proposals decide how many passes a text takes, and nothing else.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, cast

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
from jaxdiff.sampling.left_to_right import Decoding, Ids, LeftToRight, Lengths, Scores
from jaxdiff.sampling.proposals import Guessing, Proposals, Proposer, Record
from jaxdiff.sampling.rules import Logits
from jaxdiff.sampling.token_choice import is_on
from jaxdiff.types import (
    Cache,
    DraftingNetwork,
    Index,
    Keys,
    Mask,
    Sampler,
    SkippingNetwork,
    Tokens,
)
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold

SOURCES = ("lookup", "phrases", "own", "drafter")


class VerifiedState(NamedTuple):
    """Each row stands at a place of its own. The cache holds all settled tokens but the last."""

    ids: Ids  # the settled tokens, and then the proposed ones
    length: Lengths  # of the settled ones
    cache: Cache
    log_probabilities: Scores  # of the settled tokens
    proposals: Proposals
    record: Record


@dataclass(frozen=True)
class Verified(LeftToRight):
    """Speculative decoding. Its two options change the number of passes, and never the text."""

    window: int = -1  # how many proposals a pass reads; -1 reads those that pay
    drafts: str = "auto"  # their SOURCES, joined by commas, or `none`; `auto` takes all that pay

    same_keys: ClassVar[bool] = True

    def init(self, model: Decoding) -> VerifiedState:
        proposer = self.proposer(model)
        ids = model.first_ids(spare=proposer.window + 1)
        length = jnp.ones_like(model.end)  # The rest of the opening is proposed, and accepted.
        cache = model.net.start_cache(model.memory, cache_slots(model, proposer))
        no_guesses = jnp.zeros((len(ids), 0, model.head.bias.size))
        record = Record(jnp.zeros(len(ids)), jnp.zeros(len(ids)))
        proposals = proposer.propose(model, ids, length, no_guesses, record)
        ids = write_rows(ids, proposals.tokens, length, axis=1)
        return VerifiedState(ids, length, cache, jnp.zeros(ids.shape), proposals, record)

    def step(self, model: Decoding, state: VerifiedState, index: Index, keys: Keys) -> Any:
        """Reads the proposals, accepts those that were right, and proposes on."""
        proposer = self.proposer(model)
        count = proposer.window + 1
        was_done = self.done(model, state)
        # Column i reads proposal i, after the last settled token in column 0.
        is_read = (jnp.arange(count) <= state.proposals.to_read[:, None]) & ~was_done[:, None]
        logits, cache = read_window(model, proposer, is_read, state)

        def choose(column: Int[Array, ""]) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
            place = state.length + column
            # This is the key that the driver gives that step of plain decoding.
            own_keys = fold(keys, place - model.opening_length)
            return self.choose_at(model, own_keys, state.ids, place[:, None], logits[:, column])

        drafts = jnp.where(is_read[:, 1:], state.proposals.tokens, -1)
        drafts = jnp.pad(drafts, ((0, 0), (0, 1)), constant_values=-1)
        chosen, scores = skipping.choose_while_equal(choose, drafts)
        accepted = jnp.cumprod((chosen == drafts) & (drafts >= 0), axis=1).sum(axis=1)
        # A first proposal that was not read still shows how good they are.
        was_right = (chosen[:, :1] == state.proposals.tokens[:, :1]).any(axis=1)
        record = state.record.after(was_right, state.proposals.first_chance)

        ids = write_rows(state.ids, chosen, state.length, axis=1)
        scores = write_rows(state.log_probabilities, scores, state.length, axis=1)
        length = jnp.minimum(state.length + accepted + 1, model.end)
        group = count + accepted[:, None] * proposer.masks + jnp.arange(proposer.masks)
        guesses = jnp.take_along_axis(logits, group[..., None], axis=1)
        if proposer.drafted:
            guesses, cache = run_drafter(model, proposer.drafted, ids, length, cache)
        proposals = proposer.propose(model, ids, length, guesses, record)
        ids = write_rows(ids, proposals.tokens, length, axis=1)

        ids = jnp.where(was_done[:, None], state.ids, ids)
        scores = jnp.where(was_done[:, None], state.log_probabilities, scores)
        length = jnp.where(was_done, state.length, length)
        return VerifiedState(ids, length, cache, scores, proposals, record)

    def abandon(self, model: Decoding, state: VerifiedState, rows: Bool[Array, "batch"]) -> Any:
        return state._replace(length=jnp.where(rows, model.end, state.length))

    def proposer(self, model: Decoding) -> Proposer:
        """Returns the sources and the window that the options ask for, or that suit the device."""
        task = model.task
        rows = task.shaping_rows or len(model.end)
        guessing: Guessing | None = model.method.guessing(task)
        sources = self.named_sources
        drafted = getattr(model.net, "draft_masks", 0)
        if self.drafts == "auto" and drafted:
            sources = ["drafter"]
        elif self.drafts == "auto":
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
        require(
            drafted or "drafter" not in sources,
            "This model was opened with no drafter. Name one with --drafter, or load's drafter.",
        )
        drafted *= "drafter" in sources
        masks = guessing.masks if guessing and "own" in sources else 0
        window = self.window
        pass_costs = None
        if window < 0 and drafted:
            window = drafted
        elif window < 0:
            if isinstance(model.net, SkippingNetwork) and not masks:
                pass_costs = model.net.pass_costs
            window = tuned.draft_window(rows, masks, skips=pass_costs is not None)
        window = min(window, model.opening_length + model.num_steps - 2)
        if not {"lookup", "phrases"} & set(sources):
            window = min(window, max(masks, drafted))
        return Proposer(
            window=window,
            masks=min(masks, window),
            mask=guessing.mask if guessing else task.vocabulary.pad,
            looks_up="lookup" in sources,
            table=phrases.table(task.phrases) if "phrases" in sources else None,
            pass_costs=pass_costs,
            drafted=min(drafted, window),
        )

    @property
    def named_sources(self) -> list[str]:
        """The sources that `drafts` lists."""
        return [] if self.drafts in ("auto", "none") else self.named_drafts

    @property
    def named_drafts(self) -> list[str]:
        """The words of `drafts`."""
        return [name.strip() for name in self.drafts.split(",")]

    def preview(self, model: Decoding, state: VerifiedState) -> Tokens:
        """Returns the settled text, and the next pass's proposals up to the first that is none."""
        vocabulary = model.task.vocabulary
        is_shown = model.written(state.ids, state.length + state.proposals.to_read)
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
    model: Decoding, proposer: Proposer, is_read: Bool[Array, "batch count"], state: VerifiedState
) -> tuple[Logits, Cache]:
    """Returns the logits at the last settled token, the proposals, and the masks after each."""
    count = is_read.shape[1]
    offsets, visible = mask_groups.layout(count, proposer.masks)
    # Nothing is chosen after the last place, so no position need go past the one before it.
    last_read = model.end[:, None] - 2
    first = jnp.minimum(state.length[:, None] - 1, last_read)
    tokens = jnp.take_along_axis(state.ids, first + jnp.arange(count), axis=1)
    tokens = mask_groups.with_masks(tokens, proposer.masks, proposer.mask)
    positions = jnp.minimum(first + offsets, last_read)
    mask = cache_mask(visible, first, cache_slots(model, proposer))
    net = mask_groups.reading_windows(model.net)
    head = model.head
    if isinstance(net, SkippingNetwork):
        wanted = jnp.concatenate([is_read, jnp.repeat(is_read, proposer.masks, axis=1)], axis=1)
        mask &= wanted[..., None]
        net = net.only(wanted)
        head = dataclasses.replace(head, packed=net.head().packed)
    hidden, cache = net(model.memory, tokens, positions, mask, state.cache)
    return vocabulary_head.logits(hidden, head), cache


def run_drafter(
    model: Decoding, masks: int, ids: Ids, length: Lengths, cache: Cache
) -> tuple[Logits, Cache]:
    """Returns the drafter's logits for so many places after the settled tokens, and the cache."""
    net = cast(DraftingNetwork, model.net)
    position = jnp.minimum(length, model.end - 1)[:, None] - 1
    hidden, cache = net.draft(model.memory, cache, token_rows.take(ids, position), position, masks)
    return vocabulary_head.logits(hidden, model.head), cache


def cache_mask(
    visible: Bool[np.ndarray, "tokens tokens"], first: Int[Array, "batch 1"], slots: int
) -> Mask:
    """Returns a mask by which tokens from slot `first` on see all slots before, and `visible`."""
    seen = jnp.pad(visible, ((0, 0), (1, 1)), constant_values=((False, False), (True, False)))
    columns = jnp.clip(jnp.arange(slots) - first + 1, 0, len(visible) + 1)
    return seen[:, columns].swapaxes(0, 1)
