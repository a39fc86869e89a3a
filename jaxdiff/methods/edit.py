"""Edit diffusion: Edit Flows (Havasi et al., 2025), with the two-step loss (Asada and Miwa, 2025).

It is DILM-M's chain with two more jumps, deletion and substitution, and with any start. The start
is aligned with the target by fewest edits. At time t each edit is still to be made with probability
t, and the network says how many each word and each gap needs, and with which new word.
`diffusion.word_jumps` has the kinds of new word.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import edits, noising, schedules, word_jumps
from jaxdiff.diffusion.alignment import BLANK, Alignment, align
from jaxdiff.diffusion.edits import EditCounts, EditedText, Edits
from jaxdiff.diffusion.schedules import Time
from jaxdiff.diffusion.word_jumps import Word
from jaxdiff.errors import require
from jaxdiff.methods.registry import register_method
from jaxdiff.ops import vocabulary_head
from jaxdiff.sampling.editing import EditSampler, EditState, new_words
from jaxdiff.sampling.insertion import GapHead, Inserter
from jaxdiff.sampling.likely_edits import LikelyEdits, time_after
from jaxdiff.sampling.options import WithSamplers
from jaxdiff.types import (
    Batch,
    Head,
    Index,
    Keys,
    Lexicon,
    Loss,
    Memory,
    Needs,
    Network,
    Task,
    Tokens,
)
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


class Path(NamedTuple):
    """A text beside its target, in columns of words. Where the two differ, one jump is to come."""

    start: Int[Array, "batch columns pieces"]
    end: Int[Array, "batch columns pieces"]
    kinds: Int[Array, "batch columns"]  # of the new words

    def text(self, width: int, pad: int) -> EditedText:
        """Returns the text that the network reads."""
        return EditedText.free(*word_jumps.spelt(self.start, width, pad))


def aligned(task: Task, head: Head, start: Tokens, target: Tokens) -> Path:
    """Aligns words by fewest edits. Ties go to substitutes whose embeddings point the same way.

    A change of case or of a leading space is not counted. So `What is, no what was` loses its false
    start and gets a new capital, as `Who is, no what was` does, and one rule serves both.
    """
    lexicon = task.lexicon

    def in_words(tokens: Tokens) -> tuple[Tokens, Word]:
        """Returns the places at which words begin, and those words."""
        continues = word_jumps.continuations(lexicon, tokens)
        places = jnp.broadcast_to(jnp.arange(continues.shape[1]), continues.shape)
        firsts = token_rows.compact(places, token_rows.in_use(tokens) & ~continues, 0)
        words = word_jumps.words_at(tokens, continues, word_jumps.pieces_of(lexicon))
        return firsts._replace(ids=places), token_rows.take(words, firsts.ids)

    def directions(words: Word) -> Float[Array, "batch length width"]:
        rows = jax.lax.stop_gradient(vocabulary_head.rows(head, jnp.maximum(words[..., 0], 0)))
        return rows / (jnp.linalg.norm(rows, axis=2, keepdims=True) + 1e-9)

    (old_numbers, old), (new_numbers, new) = in_words(start), in_words(target)
    if lexicon:
        reached = word_jumps.hashes_of_changes(lexicon, old)[:, :, None]
        matches = (reached == word_jumps.hashes(lexicon, new)[:, None, :, None]).any(axis=3)
    else:
        spelling = np.frombuffer(task.spelling, np.int32)
        first, second = (
            jnp.take(spelling, x, mode="clip") if task.spelling else x for x in (old, new)
        )
        matches = first == second.swapaxes(1, 2)
    likeness = directions(old) @ directions(new).swapaxes(1, 2)
    columns = align(old_numbers, new_numbers, matches, likeness)
    path = Alignment(
        *(
            jnp.where(numbers[..., None] == BLANK, BLANK, token_rows.take(words, numbers))
            for numbers, words in zip(columns, (old, new), strict=True)
        )
    )
    path, kinds = word_jumps.as_jumps(lexicon, path)
    return Path(*path, kinds)


def noised(keys: Keys, path: Path, target: Tokens, t: Time) -> Path:
    """Returns z_t beside the target: each column has the target's entry with probability 1 − t.

    A text that would outgrow its buffer, which is rare, keeps only its deletions.
    """
    is_made = noising.survivors(fold(keys, "delete"), 1 - t, path.end.shape[1])
    old, new = word_jumps.size(path.start), word_jumps.size(path.end)
    longest = jnp.maximum(old.sum(axis=1), target.length) + edits.SLACK
    fits = jnp.where(is_made, new, old).sum(axis=1) <= longest
    is_made &= fits[:, None] | (new == 0)
    return path._replace(start=jnp.where(is_made[..., None], path.end, path.start))


def own_pass(
    method: "Edit",
    task: Task,
    net: Network,
    memory: Memory,
    batch: Batch,
    text: EditedText,
    t: Time,
    rows: Bool[Array, "batch"],
    keys: Keys,
) -> tuple[Tokens, Time]:
    """Returns the text and the time after one pass of `LikelyEdits` on these rows.

    Each word and gap has a random threshold. Otherwise a network that has learnt its training rows
    would make too few mistakes on them to learn from.
    """
    counts = edits.read(task, net, memory, text, t, method.gap_slots, rows=rows)
    counts, head = jax.lax.stop_gradient((counts, net.head()))
    has_source = batch.source.ids.shape[1] > 0
    thresholds = 0.1 + 0.8 * uniform(fold(keys, "threshold"), counts.states.shape[1])
    gap_head = GapHead.of(task, head, None)
    chosen, left = LikelyEdits(greedy=has_source).choose_edits(
        keys, task.lexicon, gap_head, text, counts, thresholds, rows, has_source
    )
    longest = jnp.maximum(text.tokens.length, batch.target.length + edits.SLACK)
    text, _ = edits.apply(text, chosen, longest, task.vocabulary.pad)
    return text.tokens, time_after(t, counts, left)


def edit_losses(
    method: "Edit", keys: Keys, lexicon: Lexicon | None, head: Head, counts: EditCounts, path: Path
) -> dict[str, Float[Array, "batch"]]:
    """Returns Σ Δ̂ − Σ_edits log Δ̂(edit)·p̂(its kind), and −Σ_edits log p̂(its open token).

    With `scored_tokens`, the second is estimated from so many of its terms, drawn at random.
    """
    sizes = word_jumps.size(path.start)
    has_word = sizes > 0
    place = jnp.cumsum(sizes, axis=1) - sizes  # of the column's first token, or else of its gap
    differs = (path.start != path.end).any(axis=2)
    is_new = differs & (word_jumps.size(path.end) > 0)
    of_a_word = jnp.where(
        is_new, token_rows.take(counts.substitute, place), token_rows.take(counts.delete, place)
    )
    log_counts = jnp.where(has_word, of_a_word, token_rows.take(counts.insert, place))
    slot = 2 * place + has_word
    of_the_kind = jnp.take_along_axis(token_rows.take(counts.kinds, slot), path.kinds[..., None], 2)
    log_counts += jnp.where(is_new, of_the_kind[..., 0], 0.0)
    # A word's count is capped at 1. With the excess added, the gradient stays Δ̂ − Δ past the cap.
    excess = jnp.maximum(counts.delete, 0) + jnp.maximum(counts.substitute, 0)
    count_loss = counts.total() + excess.sum(axis=1)
    count_loss -= jnp.where(differs, log_counts, 0.0).sum(axis=1)

    is_open = is_new & (path.kinds == word_jumps.OPEN)
    draws = jnp.where(is_open, uniform(keys, is_open.shape[1]), jnp.inf)
    scored = draws.argsort(axis=1)[:, : method.scored_tokens or counts.delete.shape[1]]
    slot, old, new, counted = (
        token_rows.take(x, scored) for x in (slot, path.start, path.end, is_open)
    )
    states = token_rows.take(counts.states, slot)
    labels = jnp.maximum(new[..., 0], 0)
    if lexicon:
        states = jnp.where(counted[..., None], states, 0)  # The CPU kernels skip a state of zeros.
        logits = edits.open_logits(
            lexicon, head, states, token_rows.take(counts.nearness, slot), old
        )
        losses = counted * optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    else:
        losses = vocabulary_head.cross_entropy(states, head, labels, counted)
    token_loss = losses.sum(axis=1) * is_open.sum(axis=1) / jnp.maximum(counted.sum(axis=1), 1)
    return {"count_loss": count_loss, "token_loss": token_loss}


def loss(
    method: "Edit", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """1/(t + ε) · [Σ Δ̂ − Σ_{edits still to make} log Δ̂(edit)·p̂(its word)]. ε is `weight_offset`.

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
        text = path.text(width, pad)
        own, later = own_pass(method, task, net, memory, batch, text, t, is_own, fold(keys, "pass"))
        path, t = _where(is_own, (aligned(task, head, own, target), later), (path, t))

    text = path.text(width, pad)
    counts = edits.read(task, net, memory, text, t, method.gap_slots, fold(keys, "dropout"))
    losses = edit_losses(method, fold(keys, "scored"), task.lexicon, head, counts, path)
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
        writes = token_rows.interleave(inserts, substitutes)
        lexicon = model.task.lexicon
        words, _ = new_words(
            self, fold(keys, "token"), lexicon, model.head, state.text, counts, writes
        )
        text, overflows = self.apply(model, state, Edits(deletes, substitutes, inserts, words))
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
    table_size: int = 0  # the most words in the table of edits; with 0 every jump is of one token
    scored_tokens: int = 0  # the most open tokens of a row that the loss projects; 0 is all
    token_weight: float = 1.0  # of the open tokens' loss, beside the rest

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
            table_size=self.table_size,
        )
