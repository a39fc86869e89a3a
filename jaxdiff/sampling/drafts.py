"""The drafts of `sampler=verified`: their options, and how their sources are combined."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.errors import require, require_choice
from jaxdiff.ops import tuned, vocabulary_head
from jaxdiff.ops.attention import write_rows
from jaxdiff.sampling import left_to_right, lookup, phrases, verified
from jaxdiff.sampling.left_to_right import Decoding, Ids, Lengths
from jaxdiff.sampling.rules import Logits
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.settings import only_with
from jaxdiff.types import Sampler

SOURCES = ("lookup", "phrases", "own")
UNTRAINED_MASKS = 2  # for a diffusion model that was taught no number of them
Proposal = tuple[Int[Array, "batch"], Float[Array, "batch"]]  # a token, and its chance


@dataclass(frozen=True, kw_only=True)
class DraftOptions:
    """They change how many passes a text takes, and never the text."""

    window: int = only_with(-1, sampler="verified")  # -1 suits the device and the batch
    drafts: str = only_with("auto", sampler="verified")

    def check_drafts(self, sampler: str) -> None:
        """For a subclass's `__post_init__`."""
        require(self.window >= -1, "window must not be negative, except -1 for automatic.")
        if self.drafts not in ("auto", "none"):
            for name in self.named_sources:
                require_choice("drafts, unless it is auto or none,", name, SOURCES)
        require(
            sampler == "verified" or (self.window, self.drafts) == (-1, "auto"),
            "window and drafts apply only with sampler=verified.",
        )

    @property
    def named_sources(self) -> list[str]:
        """Those that `drafts` lists."""
        if self.drafts in ("auto", "none"):
            return []
        return [name.strip() for name in self.drafts.split(",")]


def is_verified(options: object) -> bool:
    """Whether any method's options choose this sampler."""
    return isinstance(options, DraftOptions) and getattr(options, "sampler", "") == "verified"


def settles_from_the_left(options: object) -> bool:
    """Whether they choose `verified` or `jacobi`, which need a causal network and fill no gaps."""
    sampler = getattr(options, "sampler", "")
    return isinstance(options, DraftOptions) and sampler in ("verified", "jacobi")


@dataclass(frozen=True)
class Guessing:
    """How a network guesses ahead."""

    mask: int  # the token that it reads in place of those to come
    masks: int  # how many in a row
    is_trained: bool  # whether it has been taught to, which makes the masks worth their cost


def sampler(
    decoding: Decoding, choice: TokenChoice, options: DraftOptions, guessing: Guessing | None
) -> Sampler:
    """Verified decoding, with the drafts that `options` ask for."""
    rows = len(decoding.end)
    sources = chosen_sources(options, bool(decoding.task.phrases), guessing, rows)
    masks = guessing.masks if guessing and "own" in sources else 0
    int8 = decoding.head.is_int8
    window = tuned.draft_window(rows, masks, int8) if options.window < 0 else options.window
    reach = decoding.given + decoding.num_steps - 2
    if not {"lookup", "phrases"} & set(sources):
        reach = min(reach, masks)
    window = min(window, reach)
    table = phrases.table(decoding.task.phrases) if "phrases" in sources else None
    # A model that goes on from a prompt may copy it, or write at length with nothing to look up.
    adapts = options.window < 0 and window > 0 and not masks and not decoding.task.opening
    least_promise = tuned.least_promise() if adapts else 0.0
    drafting = verified.Drafting(
        window=window,
        masks=min(masks, window),
        mask=guessing.mask if guessing else decoding.task.vocabulary.pad,
        draft=functools.partial(draft, decoding, window, least_promise, "lookup" in sources, table),
        least_promise=least_promise,
    )
    return verified.sampler(decoding, choice, drafting)


def chosen_sources(
    options: DraftOptions, has_phrases: bool, guessing: Guessing | None, rows: int
) -> Sequence[str]:
    """Those that are named, which the model must have; or under `auto`, all that pay."""
    if options.drafts == "auto":
        guesses = bool(guessing and guessing.is_trained) and tuned.affords_masks(rows)
        return ["lookup", *["phrases"] * has_phrases, *["own"] * guesses]
    require(
        has_phrases or "phrases" not in options.named_sources,
        "This model has no common phrases to draft from. Training collects them; a workdir that "
        "lacks them gains them when its training command is run again.",
    )
    require(
        guessing or "own" not in options.named_sources,
        "A left-to-right model has no guesses of its own to draft from. configs/drafter.py "
        "teaches it some.",
    )
    return options.named_sources


class _Drafted(NamedTuple):
    ahead: Int[Array, ""]
    text: Ids
    odds: Float[Array, "batch"]  # that all so far are accepted
    promise: Float[Array, "batch"]


def draft(
    decoding: Decoding,
    window: int,
    least_promise: float,
    looks_up: bool,
    table: phrases.Table | None,
    ids: Ids,
    length: Lengths,
    guesses: Logits,
) -> tuple[Int[Array, "batch window"], Float[Array, "batch"]]:
    """Drafts a place at a time, each after the drafts before it. What is fixed is its own draft.

    With them comes the number that are expected to be accepted, Σ_i Π_{j≤i} chance_j. Drafting
    stops once no row can reach `least_promise`.
    """
    pad = decoding.task.vocabulary.pad
    nothing = jnp.full_like(length, pad), jnp.zeros(len(length))
    unguessed = (0, 0), (0, window + 1 - guesses.shape[1])
    guessed = jnp.pad(vocabulary_head.likeliest(guesses), unguessed)
    chances = jnp.pad(jnp.exp(guesses.max(axis=2) - jax.nn.logsumexp(guesses, axis=2)), unguessed)
    text = left_to_right.after_source(decoding.source, ids)
    start = text.shape[1] - ids.shape[1]

    def is_worth_going_on(drafted: _Drafted) -> Array:
        reachable = drafted.promise + drafted.odds * (window - drafted.ahead)
        return (drafted.ahead < window) & (reachable.max() >= least_promise)

    def draft_one(drafted: _Drafted) -> _Drafted:
        ahead, text, odds, promise = drafted
        place = length + ahead
        proposals = [nothing, (guessed[:, ahead], chances[:, ahead])]
        if looks_up:
            proposals.append(lookup.propose(text, start + place))
        if table is not None:
            proposals.append(phrases.propose(table, text[:, start:], place))
        token, chance = likeliest_of(proposals)
        token = left_to_right.or_fixed(decoding, place[:, None], token[:, None])
        odds *= jnp.where(place < decoding.fixed.length, 1.0, chance)
        text = write_rows(text, token, start + place, axis=1)
        return _Drafted(ahead + 1, text, odds, promise + odds)

    none = _Drafted(jnp.int32(0), text, jnp.ones(len(ids)), jnp.zeros(len(ids)))
    count, text, _, promise = jax.lax.while_loop(is_worth_going_on, draft_one, none)
    drafts = jnp.take_along_axis(text, start + length[:, None] + jnp.arange(window), axis=1)
    return jnp.where(jnp.arange(window) < count, drafts, pad), promise


def likeliest_of(proposals: Sequence[Proposal]) -> Proposal:
    """argmax_t 1 − Π_{sources that propose t} (1 − chance). A tie goes to the first."""
    tokens, chances = (jnp.stack(each, axis=1) for each in zip(*proposals, strict=True))
    agrees = tokens[:, :, None] == tokens[:, None]
    all_wrong = jnp.where(agrees, 1 - chances[:, None], 1.0).prod(axis=2)
    best = jnp.take_along_axis(tokens, all_wrong.argmin(axis=1, keepdims=True), axis=1)[:, 0]
    return best, 1 - all_wrong.min(axis=1)
