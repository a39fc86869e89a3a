"""Edit diffusion: Edit Flows (Havasi et al., 2025), with the two-step loss (Asada and Miwa, 2025).

It is DILM-M's chain with two more jumps, deletion and substitution, and with any start. The start
is aligned with the target by fewest edits. At time t each edit is still to be made with probability
t, and the network says how many each token and each gap needs, and with which new token.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import edits, noising, schedules
from jaxdiff.diffusion.alignment import BLANK, Alignment, align, without_blanks
from jaxdiff.diffusion.edits import EditCounts, EditedText, Edits
from jaxdiff.diffusion.schedules import Time
from jaxdiff.errors import require
from jaxdiff.methods.registry import register_method
from jaxdiff.ops import vocabulary_head
from jaxdiff.sampling.editing import EditSampler, EditState, new_tokens
from jaxdiff.sampling.insertion import GapHead, Inserter
from jaxdiff.sampling.likely_edits import LikelyEdits, time_after
from jaxdiff.sampling.options import WithSamplers
from jaxdiff.types import Batch, Head, Index, Keys, Loss, Memory, Needs, Network, Task, Tokens
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, uniform


def start_of(method: "Edit", task: Task, batch: Batch, keys: Keys) -> Tokens:
    """Returns x₀: the source, or on plain text nothing or a corrupted text, or the clean text."""
    target = batch.target
    if batch.source.ids.shape[1]:
        start = edits.source_text(task, batch.source)
    else:
        start = corrupted(fold(keys, "corrupt"), target)
        is_corrupted = uniform(fold(keys, "mends")) < method.corrupt_probability
        start = start._replace(length=start.length * is_corrupted)
    width = max(start.ids.shape[1], target.ids.shape[1])
    start, target = edits.in_buffer(start, width), edits.in_buffer(target, width)
    is_clean = uniform(fold(keys, "clean")) < method.clean_probability
    return _where(is_clean, target, start)


def corrupted(keys: Keys, text: Tokens) -> Tokens:
    """Swaps a tenth of the tokens for nearby ones, and then drops a random share.

    A nearby token is the mistake that independent insertions make.
    """
    width = text.ids.shape[1]
    share = uniform(fold(keys, "share"))
    offsets = jnp.floor(7 * uniform(fold(keys, "offset"), width)).astype(jnp.int32) - 3
    nearby = jnp.minimum(jnp.arange(width) + offsets, text.length[:, None] - 1)
    is_swapped = uniform(fold(keys, "swap"), width) < 0.1
    ids = jnp.where(is_swapped, token_rows.take(text.ids, nearby), text.ids)
    return noising.binomial_deletion(keys, text._replace(ids=ids), 1 - share, pad=0).remaining


def aligned(task: Task, head: Head, start: Tokens, target: Tokens) -> Alignment:
    """Aligns by fewest edits. Ties go to substitutes whose embeddings point the same way.

    A change of case or of a leading space is not counted. So `What is, no what was` loses its false
    start and gets a new capital, as `Who is, no what was` does, and one rule serves both.
    """

    def words(tokens: Tokens) -> Int[Array, "batch length"]:
        spelling = jnp.asarray(np.frombuffer(task.spelling, np.int32))
        return spelling[tokens.ids] if task.spelling else tokens.ids

    def directions(tokens: Tokens) -> Float[Array, "batch length width"]:
        rows = jax.lax.stop_gradient(vocabulary_head.rows(head, tokens.ids))
        return rows / (jnp.linalg.norm(rows, axis=2, keepdims=True) + 1e-9)

    matches = words(start)[:, :, None] == words(target)[:, None]
    return align(start, target, matches, directions(start) @ directions(target).swapaxes(1, 2))


def noised(keys: Keys, path: Alignment, target: Tokens, t: Time) -> Alignment:
    """Returns z_t beside the target: each column has the target's entry with probability 1 − t.

    A text that would outgrow its buffer, which is rare, keeps only its deletions.
    """
    is_made = noising.survivors(fold(keys, "delete"), 1 - t, path.end.shape[1])
    state = jnp.where(is_made, path.end, path.start)
    longest = jnp.maximum((path.start != BLANK).sum(axis=1), target.length) + edits.SLACK
    fits = (state != BLANK).sum(axis=1) <= longest
    is_made &= fits[:, None] | (path.end == BLANK)
    return Alignment(jnp.where(is_made, path.end, path.start), path.end)


def own_pass(
    method: "Edit",
    task: Task,
    net: Network,
    memory: Memory,
    batch: Batch,
    state: Tokens,
    t: Time,
    rows: Bool[Array, "batch"],
    keys: Keys,
) -> tuple[Tokens, Time]:
    """Returns the text and the time after one pass of `LikelyEdits` on these rows.

    Each token and gap has a random threshold. Otherwise a network that has learnt its training rows
    would make too few mistakes on them to learn from.
    """
    counts = edits.read(task, net, memory, state, t, method.gap_slots, rows=rows)
    counts, head = jax.lax.stop_gradient((counts, net.head()))
    has_source = batch.source.ids.shape[1] > 0
    thresholds = 0.1 + 0.8 * uniform(fold(keys, "threshold"), counts.states.shape[1])
    sampler = LikelyEdits(greedy=has_source)
    text = EditedText.free(state)
    gap_head = GapHead.of(task, head, None)
    chosen, _, left = sampler.choose_edits(
        keys, gap_head, text, counts, thresholds, rows, has_source
    )
    longest = jnp.maximum(state.length, batch.target.length + edits.SLACK)
    text, _ = edits.apply(text, chosen, longest, task.vocabulary.pad)
    return text.tokens, time_after(t, counts, left)


def edit_losses(
    method: "Edit", keys: Keys, head: Head, counts: EditCounts, path: Alignment
) -> dict[str, Float[Array, "batch"]]:
    """Returns Σ Δ̂ − Σ_edits log Δ̂(edit), and −Σ_edits log p̂(new token), for a text and its edits.

    With `scored_tokens`, the second is estimated from so many of its terms, drawn at random.
    """
    has_token = path.start != BLANK
    place = jnp.cumsum(has_token, axis=1) - has_token  # of the column's token, or else of its gap
    differs = path.start != path.end
    of_a_token = jnp.where(
        path.end == BLANK,
        token_rows.take(counts.delete, place),
        token_rows.take(counts.substitute, place),
    )
    log_counts = jnp.where(has_token, of_a_token, token_rows.take(counts.insert, place))
    # A token's count is capped at 1. With the excess added, the gradient stays Δ̂ − Δ past the cap.
    excess = jnp.maximum(counts.delete, 0) + jnp.maximum(counts.substitute, 0)
    count_loss = counts.total() + excess.sum(axis=1)
    count_loss -= jnp.where(differs, log_counts, 0.0).sum(axis=1)

    is_new = differs & (path.end != BLANK)
    draws = jnp.where(is_new, uniform(keys, is_new.shape[1]), jnp.inf)
    scored = draws.argsort(axis=1)[:, : method.scored_tokens or counts.delete.shape[1]]
    states = token_rows.take(counts.states, token_rows.take(2 * place + has_token, scored))
    labels = jnp.maximum(token_rows.take(path.end, scored), 0)
    counted = token_rows.take(is_new, scored)
    losses = vocabulary_head.cross_entropy(states, head, labels, counted)
    token_loss = losses.sum(axis=1) * is_new.sum(axis=1) / jnp.maximum(counted.sum(axis=1), 1)
    return {"count_loss": count_loss, "token_loss": token_loss}


def loss(
    method: "Edit", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """1/(t + ε) · [Σ Δ̂ − Σ_{edits still to make} log Δ̂(edit)·p̂(its token)]. ε is `weight_offset`.

    Under the two-step loss a growing share of rows first takes a pass of the network's own, and is
    aligned with the target afresh. Such a row keeps the weight of the time that it began at.
    """
    pad = task.vocabulary.pad
    target = batch.target
    head = net.head()
    start = start_of(method, task, batch, keys)
    width = start.ids.shape[1] + edits.SLACK
    t = schedules.training_time(fold(keys, "time"))
    t = jnp.where(uniform(fold(keys, "at start")) < method.start_probability, 1.0, t)
    weight = 1 / (t + method.weight_offset)
    path = noised(keys, aligned(task, head, edits.in_buffer(start, width), target), target, t)
    source = batch.source if method.reads_source else token_rows.empty_like(batch.source)
    memory = net.encode(source, fold(keys, "encoder"))

    if method.own_probability:
        is_own = uniform(fold(keys, "own")) < method.own_probability * jnp.minimum(2 * progress, 1)
        state = without_blanks(path.start, width, pad)
        own, later = own_pass(
            method, task, net, memory, batch, state, t, is_own, fold(keys, "pass")
        )
        path, t = _where(is_own, (aligned(task, head, own, target), later), (path, t))

    state = without_blanks(path.start, width, pad)
    counts = edits.read(task, net, memory, state, t, method.gap_slots, fold(keys, "dropout"))
    losses = edit_losses(method, fold(keys, "scored"), head, counts, path)
    terms = {name: weight * each for name, each in losses.items()}
    total = terms["count_loss"] + method.token_weight * terms["token_loss"]
    return Loss(total, target.length + 1.0, terms, {})


def _where(rows: Bool[Array, "batch"], flagged: Any, others: Any) -> Any:
    """Returns a tree with the flagged rows of one, and the other rows of another."""

    def select(first: Array, second: Array) -> Array:
        return jnp.where(rows.reshape(-1, *[1] * (first.ndim - 1)), first, second)

    return jax.tree.map(select, flagged, others)


@dataclass(frozen=True)
class EveryEdit(EditSampler, algorithm="every_edit"):
    """`sampler=paper`: a step from t to s makes each edit with probability Δ̂·(1 − s/t).

    It becomes exact as the steps grow finer.
    """

    def step(self, model: Inserter, state: EditState, index: Index, keys: Keys) -> EditState:
        t, s = schedules.step_times(state.time, index, self.steps)
        counts = self.read(model, state, t)
        delete, substitute, insert = (x * (1 - s / t)[:, None] for x in counts.expected())
        draws = uniform(fold(keys, "token edit"), delete.shape[1])
        draws *= jnp.maximum(delete + substitute, 1)
        deletes = draws < delete
        substitutes = ~deletes & (draws < delete + substitute)
        inserts = uniform(fold(keys, "insert"), insert.shape[1]) < insert
        ids, _ = new_tokens(
            self, fold(keys, "token"), model.head, state.text, counts, substitutes, inserts
        )
        text, overflows = self.apply(model, state, Edits(deletes, substitutes, inserts, ids))
        is_late = jnp.maximum(insert - 1, 0).sum(axis=1) >= 0.5
        return state._replace(text=text, unfinished=state.unfinished | overflows | is_late)


@register_method("edit")
@dataclass(frozen=True)
class Edit(WithSamplers):
    """The config's `method` section. The probabilities are shares of the training rows."""

    title: ClassVar[str] = "Edit diffusion, which deletes, substitutes and inserts in place"
    samplers: ClassVar = {"confidence": LikelyEdits, "paper": EveryEdit}
    sample_defaults: ClassVar = {"sampler": "paper", "steps": 1024}

    weight_offset: float = 0.0
    gap_slots: bool = False
    reads_source: bool = True  # beside the text that began as it. Otherwise a pass is half as long.
    start_probability: float = 0.0  # at t = 1, where `LikelyEdits` begins
    own_probability: float = 0.0  # after a pass of its own, from halfway through a run
    clean_probability: float = 0.0  # whose start is their target
    corrupt_probability: float = 0.0  # on plain text: whose start is corrupted, and not empty
    scored_tokens: int = 0  # the most new tokens of a row that the loss projects; 0 is all
    token_weight: float = 1.0  # of the new tokens' loss, beside the counts'

    loss = loss

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(value >= 0, f"method.{name} must not be negative.")
            require(value <= 1 or "probability" not in name, f"method.{name} must be at most 1.")

    @property
    def needs(self) -> Needs:
        """What it asks of the network and the batches."""
        extra_tokens = ("mask",) if self.gap_slots else ()
        return Needs(
            timed=True,
            edits=True,
            extra_tokens=extra_tokens,
            infills=True,
            gap_slots=self.gap_slots,
        )
