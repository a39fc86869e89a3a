"""`sampler=confidence` for insertion: few passes, each of which inserts something.

The exact samplers treat the gaps of one step as independent, so two gaps that both want a word
both get it. Here the surer gap gets it, and the other is read again. Nor is there a grid of times:
the time moves on by as much as the insertions would have taken. This is not an exact sampler.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion.gaps import Gaps, GapStates, slotted_length
from jaxdiff.errors import require
from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.skipping import can_skip, map_where
from jaxdiff.sampling import insertion
from jaxdiff.sampling.insertion import GapHead, Proposal
from jaxdiff.sampling.numbers import limited
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.settings import only_with
from jaxdiff.types import Hidden, Keys, Output, Prompt, Sampler, Task
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, gumbel

PerRow = Float[Array, "batch"]
PerGap = Float[Array, "batch gaps"]
Rows = Bool[Array, "batch"]


@dataclass(frozen=True, kw_only=True)
class ConfidenceOptions(TokenChoice):
    """Those that this sampler reads. A method's own options say which other samplers do too."""

    steps: int = 1024
    sampler: str = "paper"
    min_count: float = 0.0
    greedy_gap: bool = False
    repeat_penalty: float = only_with(0.0, sampler="confidence")
    neighbour_penalty: float = only_with(0.0, sampler="confidence")

    def __post_init__(self) -> None:
        TokenChoice.__post_init__(self)
        require(self.steps >= 1, "steps must be at least 1.")
        require(0 <= self.min_count < 1, "min_count must be at least 0 and below 1.")
        for name in ("repeat_penalty", "neighbour_penalty"):
            require(getattr(self, name) >= 0, f"{name} must not be negative.")
        for field in dataclasses.fields(self):
            own = field.metadata.get("only_with", {}).get("sampler", self.sampler)
            require(
                own == self.sampler or getattr(self, field.name) == field.default,
                f"{field.name} applies only with sampler={own}.",
            )

    @classmethod
    def giving_way(cls, own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """An option of the paper's sampler chooses it in place of a preset's `confidence`."""
        asks_for_paper = given.keys() & {"grid_power", "rate_multiplier"}
        return {"sampler": "paper"} if asks_for_paper and own["sampler"] == "confidence" else {}

    @property
    def penalises_repeats(self) -> bool:
        """Whether it matters which tokens spell the same word."""
        return bool(self.repeat_penalty or self.neighbour_penalty)


class Process(NamedTuple):
    """What stays the same from step to step."""

    task: Task
    prompt: Prompt
    # A pass for some rows at a noise level. Its scalars are log Δ̂_i, and −∞ in a closed gap.
    read: Callable[[Task, insertion.State, PerRow, Rows], GapStates]
    pass_length: Callable[[insertion.State], Int[Array, "batch"]]
    head: GapHead
    options: ConfidenceOptions
    start: PerRow  # the noise level, below which the missing tokens were deleted evenly


class State(NamedTuple):
    """The text, and its noise level."""

    text: insertion.State
    noise: PerRow
    stopped: Rows


def sampler(process: Process) -> Sampler:
    """A row stops once it lacks under half a token, or no gap lacks `min_count`."""
    text = insertion.start(process.prompt, process.head.words)
    return Sampler(
        steps=limited(process.task.room + 1, process.options.steps),
        init=lambda: State(text, process.start, jnp.zeros(len(process.start), bool)),
        step=functools.partial(step, process),
        finish=finish,
        done=lambda state: state.stopped,
    )


def finish(state: State) -> Output:
    """An output is unfinished if half a token was still due, or found no room."""
    return insertion.finish(state.text)


def step(process: Process, state: State, index: Int[Array, ""], keys: Keys) -> State:
    """Inserts an even share of the Δ̂ missing tokens over the passes that are left."""
    options = process.options
    text = state.text
    gaps = insertion.as_asked(process.prompt, text, read_narrowly(process, state))
    counts = jnp.where(state.stopped[:, None], 0.0, jnp.exp(gaps.scalars))
    missing = counts.sum(axis=1)
    least_count = jnp.where(process.prompt.expected > 0, 0.0, options.min_count)
    eligible = (counts > least_count[:, None]) & (missing >= 0.5)[:, None]
    passes_left = options.steps - index
    due = jnp.maximum(jnp.ceil(jnp.round(missing) / passes_left), 1)

    choose = functools.partial(choose_tokens, process, fold(keys, "token"), text, gaps.hidden)
    if options.greedy_gap:  # by how many such tokens the gap is expected to lack
        wanted = eligible
        ids, log_probabilities = choose(wanted)
        scores = gaps.scalars + log_probabilities
    else:  # by a draw in proportion to the counts, so that the others need no token
        scores = gaps.scalars + gumbel(fold(keys, "gap"), counts.shape[1])
        wanted = eligible & (ranks(scores, eligible) < due[:, None])
        ids, _ = choose(wanted)
    inserts = surest(scores, process.head.spelling[ids], wanted, due)

    inserted = inserts.sum(axis=1)
    left_out = jnp.where(eligible, counts, 0.0).sum(axis=1) - inserted
    pending = jnp.where(passes_left == 1, jnp.maximum(left_out, 0), 0.0)
    grown = insertion.insert(process.task, text, Proposal(inserts, ids, pending))
    noise = state.noise * share_of_noise_left(missing, inserted)
    return State(grown, noise, stopped=(inserted == 0) | (grown.pending > 0))


def choose_tokens(
    process: Process, keys: Keys, text: insertion.State, hidden: Hidden, wanted: Gaps
) -> tuple[Int[Array, "batch gaps"], PerGap]:
    """A token for each wanted gap, and its log-probability less its penalties.

    A word of the text loses `repeat_penalty`, and one beside the gap `neighbour_penalty` too.
    """
    options = process.options
    head, words = process.head
    spelling = process.head.spelling
    none = len(spelling)
    held = jnp.where(token_rows.in_use(text.tokens), spelling[text.tokens.ids], none)
    is_held = jax.vmap(lambda row: jnp.zeros(none, bool).at[row].set(True, mode="drop"))(held)
    is_held = is_held[:, spelling]
    edged = jnp.pad(held, ((0, 0), (1, 1)), constant_values=none)
    guarded = None if words is None else insertion.guarded_gaps(text, words)

    def choose(row: Int[Array, "few"], gap: Int[Array, "few"]) -> tuple[Array, Array]:
        scores = jax.nn.log_softmax(vocabulary_head.logits(hidden[row, gap], head))
        is_beside = (spelling == edged[row, gap, None]) | (spelling == edged[row, gap + 1, None])
        scores -= options.repeat_penalty * is_held[row] + options.neighbour_penalty * is_beside
        if words is not None and guarded is not None:
            scores = jnp.where(guarded[row, gap, None] & words.joins, -jnp.inf, scores)
        own_keys = jax.vmap(jax.random.fold_in)(keys[row], gap)
        if 0 < options.top_k < none:  # Noise for every token would cost more than the projection.
            best, tokens = jax.lax.top_k(scores, options.top_k)
            token = tokens[jnp.arange(len(row)), options.pick(own_keys, best)]
        else:
            token = options.pick(own_keys, scores)
        return token, scores[jnp.arange(len(row)), token]

    return map_where(wanted, choose)


def ranks(scores: PerGap, eligible: Gaps) -> Int[Array, "batch gaps"]:
    """From 0 for the highest score, with the gaps that are not eligible last."""
    finite = jnp.maximum(scores, jnp.finfo(scores.dtype).min)
    return jnp.where(eligible, -finite, jnp.inf).argsort().argsort()


def surest(scores: PerGap, ids: Int[Array, "batch gaps"], eligible: Gaps, count: PerRow) -> Gaps:
    """The `count` eligible gaps of the highest score, of which no two have the same token."""
    rank = ranks(scores, eligible)
    is_surer = rank[:, None, :] < rank[:, :, None]
    is_second = (is_surer & (ids[:, None, :] == ids[:, :, None])).any(axis=2)
    eligible &= ~is_second
    return eligible & (ranks(scores, eligible) < count[:, None])


def share_of_noise_left(missing: PerRow, inserted: Int[Array, "batch"]) -> PerRow:
    """Of Δ uniform times below t, the k-th largest has the mean t·(Δ + 1 − k)/(Δ + 1)."""
    return jnp.maximum(missing + 1 - inserted, 0.5) / (missing + 1)


def read_narrowly(process: Process, state: State) -> GapStates:
    """Reads each row that has not stopped, at the narrowest of a few widths that holds it."""
    running = ~state.stopped
    if not can_skip():
        return process.read(process.task, state.text, state.noise, running)
    lengths = process.pass_length(state.text)
    parts = []
    shortest = 0
    for width in insertion.buffer_widths(slotted_length(process.task.room)):
        rows = running & (shortest < lengths) & (lengths <= width)
        task = dataclasses.replace(process.task, pass_width=width)
        parts.append((rows, process.read(task, state.text, state.noise, rows)))
        shortest = width
    gaps = parts[0][1]
    for rows, part in parts[1:]:
        gaps = jax.tree.map(functools.partial(_by_rows, rows), part, gaps)
    return gaps


def _by_rows(rows: Rows, new: Array, old: Array) -> Array:
    return jnp.where(jnp.expand_dims(rows, tuple(range(1, new.ndim))), new, old)
