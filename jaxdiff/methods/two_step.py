"""Two-step mask diffusion (Asada and Miwa, 2025), on the canvas `<s> y </s> <pad>…`."""

from dataclasses import dataclass
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiff.diffusion import mask_groups, noising, schedules
from jaxdiff.errors import require, require_choice
from jaxdiff.methods.registry import register_method
from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.ctc import ctc_loss
from jaxdiff.ops.skipping import argmax_where, decode_rows
from jaxdiff.sampling import exposure_bias
from jaxdiff.sampling.confidence import Confidence
from jaxdiff.sampling.ddim import Ddim
from jaxdiff.sampling.jacobi import Jacobi
from jaxdiff.sampling.options import WithSamplers
from jaxdiff.sampling.proposals import Guessing
from jaxdiff.sampling.verified import VerifiedDenoiser
from jaxdiff.settings import only_with
from jaxdiff.types import (
    Batch,
    Canvas,
    CanvasLayout,
    Head,
    Hidden,
    Keys,
    Loss,
    MarkovNetwork,
    Memory,
    Needs,
    Network,
    Places,
    Task,
    Tokens,
    Vocabulary,
)
from jaxdiff.utils import token_rows
from jaxdiff.utils.integers import ceil_divide
from jaxdiff.utils.randomness import fold, uniform

CANVAS_SHARE = 0.25  # of the rows, under `draft_masks`


def gold_canvas(method: "TwoStep", batch: Batch, vocabulary: Vocabulary) -> Tokens:
    """Returns the clean text as the network is to predict it, with masks after a cut target."""
    framed = token_rows.frame(batch.target, vocabulary)
    gold = token_rows.fill_with_end(framed, vocabulary) if method.shifted else framed
    length = gold.length - 1 + batch.has_end
    is_known = batch.has_end[:, None] | token_rows.in_use(Tokens(gold.ids, length))
    return Tokens(jnp.where(is_known, gold.ids, vocabulary.mask_id), length)


def masked(text: Canvas, kept: Places, vocabulary: Vocabulary) -> Canvas:
    """Masks what is not `kept`. A predicted blank is always fed back as a mask."""
    if vocabulary.blank is not None:
        kept = kept & (text != vocabulary.blank)
    return jnp.where(kept, text, vocabulary.mask_id)


def read_canvas(
    method: "TwoStep",
    task: Task,
    net: Network,
    memory: Memory,
    canvas: Canvas,
    rows: Bool[Array, "batch"] | None = None,
    dropout: Keys | None = None,
) -> Hidden:
    """Returns the state that predicts each place of the canvas, in `rows` or all."""
    inputs = token_rows.whole(canvas)
    if method.shifted:
        inputs = token_rows.prepend(task.decoder_start, token_rows.whole(canvas[:, :-1]))
    return decode_rows(rows, net, memory, inputs, dropout=dropout)


def objective(
    hidden: Hidden, head: Head, gold: Tokens, vocabulary: Vocabulary
) -> tuple[Float[Array, "batch"], dict[str, Bool[Array, "batch"]]]:
    """Returns the mean cross-entropy, or with a blank the CTC loss a label; and the counts."""
    if vocabulary.blank is None:
        losses = vocabulary_head.cross_entropy(hidden, head, gold.ids)
        return losses.mean(axis=1, where=gold.ids != vocabulary.mask_id), {}
    total, fits = ctc_loss(hidden, head, gold, vocabulary.blank)
    return total / gold.length, {"ctc_impossible_rows": ~fits}


def training_masks(method: "TwoStep", keys: Keys, width: int) -> tuple[Places, Places]:
    """Returns what each pass keeps at a uniform t: with probability ᾱ_t, or afresh ᾱ_{t−1}."""
    keep_probability = schedules.keep_probabilities(method.timesteps, method.final_mask_rate)
    draw_time = jax.vmap(lambda key: jax.random.randint(key, (), 1, method.timesteps + 1))
    t = draw_time(fold(keys, "time"))
    first = noising.survivors(fold(keys, "mask"), keep_probability[t], width)
    if method.second_mask == "same":
        return first, first
    return first, noising.survivors(fold(keys, "second mask"), keep_probability[t - 1], width)


def loss(
    method: "TwoStep",
    task: Task,
    net: Network,
    batch: Batch,
    keys: Keys,
    progress: Float[Array, ""],
) -> Loss:
    """Returns the two-step loss: objective(net(noise(z)), y).

    With probability p_k, z is the argmax of net(noise(y)), without gradient; otherwise it is y. So
    the network learns to read its own mistakes, as it will in sampling. p_k is the run's progress.

    With `draft_masks`, a quarter of the rows have this loss: see `loss_with_drafts`.
    """
    vocabulary = task.vocabulary
    head = net.head()
    gold = gold_canvas(method, batch, vocabulary)
    memory = net.encode(batch.source, fold(keys, "encoder"))
    first_kept, second_kept = training_masks(method, keys, gold.ids.shape[1])
    on_canvas = uniform(fold(keys, "canvas")) < (CANVAS_SHARE if method.drafts else 1)

    def noised(text: Canvas, kept: Places, keys: Keys) -> Canvas:
        noisy = masked(text, kept, vocabulary)
        return noising.replace_randomly(
            fold(keys, "replace"), noisy, method.replace_probability, vocabulary
        )

    p_k = (
        progress if method.own_prediction == "linear" else float(method.own_prediction == "always")
    )
    text = gold.ids
    if method.own_prediction != "never":
        takes_own = on_canvas & (uniform(fold(keys, "own")) < p_k)
        first_keys = fold(keys, "first pass")
        noisy = noised(gold.ids, first_kept, first_keys)
        dropout = fold(first_keys, "dropout")
        first_pass = read_canvas(method, task, net, memory, noisy, takes_own, dropout)
        will_be_read = takes_own[:, None] & second_kept
        guess = argmax_where(will_be_read, *jax.lax.stop_gradient((first_pass, head)))
        text = jnp.where(takes_own[:, None], guess, gold.ids)
    second_keys = fold(keys, "second pass")
    noisy = noised(text, second_kept, second_keys)

    weight = jnp.ones(len(text))
    terms = {"p_k": p_k * weight}
    if method.drafts:
        text_loss, noise_loss = loss_with_drafts(
            method, task, net, memory, gold, noisy, on_canvas, second_keys
        )
        terms |= {"text_loss": text_loss, "noise_loss": noise_loss}
        return Loss(text_loss + noise_loss, weight, terms, {})
    second_pass = read_canvas(method, task, net, memory, noisy, None, fold(second_keys, "dropout"))
    total, counts = objective(second_pass, head, gold, vocabulary)
    return Loss(total, weight, terms, counts)


def loss_with_drafts(
    method: "TwoStep",
    task: Task,
    net: Network,
    memory: Memory,
    gold: Tokens,
    noisy: Canvas,
    on_canvas: Bool[Array, "batch"],
    keys: Keys,
) -> tuple[Float[Array, "batch"], Float[Array, "batch"]]:
    """Returns the mean cross-entropy of the clean text, and that of the noise beside it.

    One pass reads both. A row's noise is its `noisy` canvas if it is `on_canvas`. Otherwise it is
    as many masks, in groups after random prefixes, which is what `jacobi` shows the network. The
    Markov head tells each of those masks the token before it.
    """
    width = gold.ids.shape[1]
    masks = method.draft_masks
    text = token_rows.prepend(task.decoder_start, gold)
    groups = ceil_divide(width, masks)
    anchors = mask_groups.random_anchors(fold(keys, "anchors"), text, groups)
    drafts = mask_groups.layout(width, masks, anchors)

    # The canvas is one long group, which sees none of the text.
    slot = jnp.arange(groups * masks + width) - width
    is_canvas = on_canvas[:, None] & (slot >= 0)
    layout = mask_groups.Layout(
        anchor=jnp.where(is_canvas, -1, drafts.anchor),
        depth=jnp.where(is_canvas, slot + 1, drafts.depth),
    )
    canvas = token_rows.prepend(task.decoder_start, token_rows.whole(noisy)).ids
    ids = jnp.where(slot < 0, token_rows.take(text.ids, layout.offsets), task.vocabulary.mask_id)
    ids = jnp.where(is_canvas, token_rows.take(canvas, layout.offsets), ids)

    positions = jnp.minimum(layout.offsets, width - 1)
    read = mask_groups.reading_windows(net)
    hidden, _ = read(memory, ids, positions, layout.visible, dropout=fold(keys, "dropout"))
    previous = vocabulary_head.rows(net.head(), token_rows.take(text.ids, positions[:, width:]))
    shift = cast(MarkovNetwork, net).markov(hidden[:, width:], previous)
    hidden = hidden.at[:, width:].add(jnp.where(on_canvas[:, None, None], 0, shift))
    known = (gold.ids != task.vocabulary.mask_id).sum(axis=1)
    has_label = layout.offsets < jnp.where(is_canvas, known[:, None], gold.length[:, None])

    def mean_loss(part: slice) -> Float[Array, "batch"]:
        states, places, counted = (x[:, part] for x in (hidden, positions, has_label))
        return mask_groups.mean_loss(states, net.head(), text, places, counted)

    return mean_loss(slice(width)), mean_loss(slice(width, None))


def path_losses(
    method: "TwoStep", task: Task, net: Network, batch: Batch, keys: Keys
) -> Float[Array, "2 batch"]:
    """Returns the objective on one of its own drafts, and on the gold text under those masks."""
    vocabulary = task.vocabulary
    gold = gold_canvas(method, batch, vocabulary)
    memory = net.encode(batch.source)
    prompt = token_rows.blank_prompt(task, batch.source)
    sampler = method.sampler(task, net, prompt, Ddim(steps=exposure_bias.STEPS))
    own = exposure_bias.random_preview(sampler, keys)
    kept = own != vocabulary.mask_id

    def score(text: Canvas) -> Float[Array, "batch"]:
        hidden = read_canvas(method, task, net, memory, masked(text, kept, vocabulary))
        return objective(hidden, net.head(), gold, vocabulary)[0]

    return jax.lax.map(score, jnp.stack([own, gold.ids]))


@register_method("two_step")
@dataclass(frozen=True)
class TwoStep(WithSamplers):
    """The config's `method` section."""

    title: ClassVar[str] = "Two-step mask diffusion (Asada and Miwa, 2025)"
    revises: ClassVar[bool] = True
    samplers: ClassVar = {
        "confidence": Confidence,
        "jacobi": Jacobi,
        "ddim": Ddim,
        "paper": Ddim,  # as every method calls its authors' sampler
        "verified": VerifiedDenoiser,
    }
    sample_defaults: ClassVar = {"sampler": "paper", "steps": 200, "greedy": True, "lookahead": 0}

    objective: str = "ctc"
    own_prediction: str = "linear"  # how p_k grows
    second_mask: str = "same"
    timesteps: int = 1000
    final_mask_rate: float = 0.005
    replace_probability: float = 0.1
    shifted: bool = False  # position i reads token i - 1, as in pretraining
    draft_masks: int = only_with(0, objective="cross_entropy", shifted=True)

    loss = loss
    path_losses = path_losses

    def __post_init__(self) -> None:
        require_choice("method.objective", self.objective, ("ctc", "cross_entropy"))
        require_choice("method.own_prediction", self.own_prediction, ("linear", "always", "never"))
        require_choice("method.second_mask", self.second_mask, ("same", "fresh"))
        require(self.draft_masks >= 0, "method.draft_masks must not be negative.")
        require(self.timesteps >= 1, "method.timesteps must be at least 1.")
        require(
            0 < self.final_mask_rate <= 1, "method.final_mask_rate must be above 0 and at most 1."
        )
        require(
            0 <= self.replace_probability <= 1, "method.replace_probability must be from 0 to 1."
        )

    @property
    def needs(self) -> Needs:
        """CTC needs a blank token, and drafts a Markov head."""
        extra_tokens = ("mask", "blank") if self.objective == "ctc" else ("mask",)
        return Needs(
            causal=None, extra_tokens=extra_tokens, full_canvas=True, markov_head=self.drafts
        )

    @property
    def drafts(self) -> bool:
        """Whether it learns to guess ahead after a clean prefix."""
        return bool(self.draft_masks) and self.predicts_next_token

    @property
    def predicts_next_token(self) -> bool:
        """Whether a causal network that it trained can also write from left to right."""
        return self.shifted and self.objective == "cross_entropy"

    def canvas_layout(self, task: Task) -> CanvasLayout:
        """Returns the layout `<s> y </s> …`. Under CTC, no place is known to lie after `</s>`."""
        filler = task.vocabulary.eos if self.shifted else task.vocabulary.pad
        return CanvasLayout(task.room + 2, True, None if self.objective == "ctc" else filler)

    def denoise(
        self, task: Task, net: Network, memory: Memory, canvas: Canvas, rows: Array | None = None
    ) -> Hidden:
        """Returns the state that predicts each place of a sampler's canvas, in `rows` or all."""
        without_blanks = masked(canvas, jnp.array(True), task.vocabulary)
        return read_canvas(self, task, net, memory, without_blanks, rows)

    def opening(self, task: Task) -> tuple[int, ...]:
        """Returns the tokens from which it writes from left to right."""
        return task.decoder_start, task.vocabulary.bos

    def guessing(self, task: Task) -> Guessing:
        """Returns how its masks guess ahead under `jacobi` and `verified`."""
        if not self.drafts:
            return Guessing(task.vocabulary.mask_id)
        return Guessing(task.vocabulary.mask_id, self.draft_masks, is_trained=True)
