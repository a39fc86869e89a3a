"""Two-step mask diffusion (Asada and Miwa, 2025), on the canvas `<s> y </s> <pad>…`."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiff.diffusion import mask_groups, noising, schedules
from jaxdiff.errors import require, require_choice
from jaxdiff.methods.registry import register_method
from jaxdiff.ops.ctc import ctc_loss
from jaxdiff.ops.skipping import argmax_where, decode_rows
from jaxdiff.ops.vocabulary_head import cross_entropy, forbid
from jaxdiff.sampling import confidence, ddim, drafts, exposure_bias, forms, jacobi, left_to_right
from jaxdiff.sampling.forms import Form, FormHead
from jaxdiff.sampling.numbers import steerable
from jaxdiff.sampling.token_choice import TokenChoice, asks_to_draw
from jaxdiff.settings import only_with
from jaxdiff.types import (
    Batch,
    Canvas,
    Head,
    Hidden,
    Keys,
    Loss,
    Memory,
    Needs,
    Network,
    Output,
    Places,
    Prompt,
    Sampler,
    Task,
    Tokens,
    Vocabulary,
)
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, uniform


@dataclass(frozen=True, kw_only=True)
class TwoStepOptions(TokenChoice, confidence.UnmaskingOptions):
    """The config's `sample` section. `ddim` and `paper` name one sampler."""

    samplers: ClassVar[tuple[str, ...]] = ("ddim", "paper", "confidence", "jacobi", "verified")
    of_the_canvas: ClassVar[tuple[str, ...]] = (
        *confidence.UnmaskingOptions.of_the_canvas,
        "tolerance",
    )

    steps: int = 200
    merge_repeats: bool = False
    # Naming the paper's sampler also chooses its argmax, unless a draw is asked for.
    greedy: bool = only_with(True, sampler=("confidence", "jacobi", "verified"))
    tolerance: float = only_with(0.0, sampler="jacobi")

    def __post_init__(self) -> None:
        TokenChoice.__post_init__(self)
        confidence.UnmaskingOptions.__post_init__(self)
        require(self.steps >= 1, "steps must be at least 1.")
        require(
            not (self.merge_repeats and self.min_length),
            "merge_repeats shortens a text, so it takes max_length but not min_length.",
        )
        require(self.tolerance >= 0, "tolerance must not be negative.")
        require(
            not self.tolerance or (self.sampler == "jacobi" and self.greedy),
            "tolerance applies only with sampler=jacobi and greedy tokens.",
        )
        require(
            self.sampler != "jacobi" or self.candidates == 1,
            "sampler=jacobi follows one text, and so takes no candidates.",
        )

    @classmethod
    def giving_way(cls, own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """An option that one sampler alone has chooses that sampler. A draw has no tolerance."""
        changes = super().giving_way(own, given)
        if given.get("tolerance"):
            return changes | {"sampler": "jacobi"}
        if own["sampler"] == "jacobi" and given.keys() & {"threshold", "patience", "candidates"}:
            changes["sampler"] = "confidence"
        draws = asks_to_draw(given) or not given.get("greedy", True)
        return changes | {"tolerance": 0.0} if draws else changes


def gold_canvas(method: "TwoStep", target: Tokens, vocabulary: Vocabulary) -> Tokens:
    """The clean text as the network is to predict it."""
    framed = token_rows.frame(target, vocabulary)
    return token_rows.fill_with_end(framed, vocabulary) if method.shifted else framed


def masked(text: Canvas, kept: Places, vocabulary: Vocabulary) -> Canvas:
    """Masks what is not `kept`. A predicted blank is always fed back as a mask."""
    if vocabulary.blank is not None:
        kept = kept & (text != vocabulary.blank)
    return jnp.where(kept, text, vocabulary.mask_id)


def denoise(
    method: "TwoStep",
    task: Task,
    net: Network,
    memory: Memory,
    canvas: Canvas,
    rows: Bool[Array, "batch"] | None = None,
    dropout: Keys | None = None,
) -> Hidden:
    """The state that predicts each place of the canvas, in `rows` or all."""
    inputs = token_rows.whole(canvas)
    if method.shifted:
        inputs = token_rows.prepend(task.decoder_start, token_rows.whole(canvas[:, :-1]))
    return decode_rows(rows, net, memory, inputs, dropout=dropout)


def objective(
    hidden: Hidden, head: Head, gold: Tokens, vocabulary: Vocabulary
) -> tuple[Float[Array, "batch"], dict[str, Bool[Array, "batch"]]]:
    """The mean cross-entropy over the canvas, or with a blank the CTC loss a label; and counts."""
    if vocabulary.blank is None:
        return cross_entropy(hidden, head, gold.ids).mean(axis=1), {}
    total, fits = ctc_loss(hidden, head, gold, vocabulary.blank)
    return total / gold.length, {"ctc_impossible_rows": ~fits}


def training_masks(method: "TwoStep", keys: Keys, width: int) -> tuple[Places, Places]:
    """What each pass keeps, at a uniform t: a token with probability ᾱ_t, or afresh ᾱ_{t−1}."""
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
    """The two-step loss: objective(net(noise(z)), y).

    With probability p_k, z is the argmax of net(noise(y)), without gradient; otherwise it is y. So
    the network learns to read its own mistakes, as it will in sampling. p_k is the run's progress.

    `draft_masks` adds the two losses of `mask_groups`: of the clean text, and of guesses after it.
    """
    vocabulary = task.vocabulary
    head = net.head()
    gold = gold_canvas(method, batch.target, vocabulary)
    memory = net.encode(batch.source, fold(keys, "encoder"))
    first_kept, second_kept = training_masks(method, keys, gold.ids.shape[1])

    def noisy_pass(text: Canvas, kept: Places, keys: Keys, rows: Array | None = None) -> Hidden:
        noisy = masked(text, kept, vocabulary)
        noisy = noising.replace_randomly(
            fold(keys, "replace"), noisy, method.replace_probability, vocabulary
        )
        return denoise(method, task, net, memory, noisy, rows, fold(keys, "dropout"))

    p_k = (
        progress if method.own_prediction == "linear" else float(method.own_prediction == "always")
    )
    text = gold.ids
    if method.own_prediction != "never":
        takes_own = uniform(fold(keys, "own")) < p_k
        first_pass = noisy_pass(gold.ids, first_kept, fold(keys, "first pass"), takes_own)
        will_be_read = takes_own[:, None] & second_kept
        guess = argmax_where(will_be_read, *jax.lax.stop_gradient((first_pass, head)))
        text = jnp.where(takes_own[:, None], guess, gold.ids)
    second_pass = noisy_pass(text, second_kept, fold(keys, "second pass"))

    total, counts = objective(second_pass, head, gold, vocabulary)
    weight = jnp.ones(len(text))
    terms = {"p_k": p_k * weight}
    if method.draft_masks and method.needs.verifies:
        text_loss, draft_loss = mask_groups.losses(
            net,
            memory,
            head,
            token_rows.prepend(task.decoder_start, gold),
            method.draft_masks,
            vocabulary.mask_id,
            fold(keys, "drafts"),
            of_text=True,
        )
        total += text_loss + draft_loss
        terms |= {"text_loss": text_loss, "draft_loss": draft_loss}
    return Loss(total, weight, terms, counts)


def path_losses(
    method: "TwoStep", task: Task, net: Network, batch: Batch, keys: Keys
) -> Float[Array, "2 batch"]:
    """The objective on one of its own drafts, and on the gold text under those masks."""
    vocabulary = task.vocabulary
    gold = gold_canvas(method, batch.target, vocabulary)
    memory = net.encode(batch.source)
    options = TwoStepOptions(steps=exposure_bias.STEPS)
    prompt = token_rows.blank_prompt(task, batch.source)
    own = exposure_bias.random_draft(sampler(method, task, net, prompt, options), keys)
    kept = own != vocabulary.mask_id

    def score(text: Canvas) -> Float[Array, "batch"]:
        hidden = denoise(method, task, net, memory, masked(text, kept, vocabulary))
        return objective(hidden, net.head(), gold, vocabulary)[0]

    return jax.lax.map(score, jnp.stack([own, gold.ids]))


@steerable
def sampler(
    method: "TwoStep", task: Task, net: Network, prompt: Prompt, options: TwoStepOptions
) -> Sampler:
    """The paper's sampler, that by confidence, or Jacobi's. All three write on the canvas.

    Under `verified` the network writes from left to right, and its denoising drafts.
    """
    vocabulary = task.vocabulary
    if options.sampler == "verified":
        opening = task.decoder_start, vocabulary.bos
        decoding = left_to_right.start(task, net, prompt, opening, options.as_rules(2))
        count = method.draft_masks or drafts.UNTRAINED_MASKS
        guessing = drafts.Guessing(vocabulary.mask_id, count, is_trained=method.draft_masks > 0)
        return drafts.sampler(decoding, options, options, guessing)
    memory, prompt = token_rows.repeat_rows((net.encode(prompt.source), prompt), options.candidates)
    mask = vocabulary.mask_id
    form = forms.form(
        task, prompt, options, task.room + 2, starts=True, filler=filler(method, task)
    )
    head = FormHead.of(forbid(net.head(), [mask]), form, vocabulary)
    finish = functools.partial(read_output, vocabulary, options.merge_repeats, form)

    def read(guess: Canvas, rows: Bool[Array, "batch"] | None = None) -> Hidden:
        return denoise(method, task, net, memory, masked(guess, jnp.array(True), vocabulary), rows)

    if options.sampler == "jacobi":
        settling = jacobi.Process(
            net=mask_groups.reading_windows(net),
            memory=memory,
            opening=task.decoder_start,
            head=head,
            choice=options,
            vocabulary=vocabulary,
            given=form.given,
            num_steps=options.steps,
            lookahead=options.lookahead,
            tolerance=options.tolerance,
        )
        return jacobi.sampler(settling, finish)
    if options.sampler == "confidence":
        predict = functools.partial(confidence.predict_with, read, head, options)
        unmasking = confidence.Unmasking(options, options.steps, vocabulary, predict, revises=True)
        return confidence.sampler(unmasking, form.given, finish)
    keep_probability = schedules.keep_probabilities(method.timesteps, method.final_mask_rate)
    process = ddim.Process(read, head, options, form.given, mask, keep_probability, options.steps)
    return ddim.sampler(process, finish, options.candidates)


def filler(method: "TwoStep", task: Task) -> int | None:
    """What follows `</s>`. Under CTC, no place is known to lie after it."""
    if method.objective == "ctc":
        return None
    return task.vocabulary.eos if method.shifted else task.vocabulary.pad


def read_output(vocabulary: Vocabulary, merge_repeats: bool, form: Form, guess: Canvas) -> Output:
    """CTC merges repeats and drops blanks. Otherwise the text ends at the first `</s>`."""
    is_ctc = vocabulary.blank is not None
    keep = token_rows.is_text(guess, vocabulary)
    if is_ctc or merge_repeats:
        keep &= ~token_rows.repeats(guess) | (form.given != vocabulary.mask_id)
    if not is_ctc:
        keep &= token_rows.before_end(guess, vocabulary)
    tokens = token_rows.compact(guess, keep, vocabulary.pad)
    output = Output(tokens, unfinished=~token_rows.has_end(guess, vocabulary))
    return forms.within_limit(form, output, vocabulary.pad)


@register_method("two_step")
@dataclass(frozen=True)
class TwoStep:
    """The config's `method` section."""

    title: ClassVar[str] = "Two-step mask diffusion (Asada and Miwa, 2025)"
    options: ClassVar[type] = TwoStepOptions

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
    sampler = sampler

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
        """CTC needs a blank token."""
        extra_tokens = ("mask", "blank") if self.objective == "ctc" else ("mask",)
        verifies = self.shifted and self.objective == "cross_entropy"
        return Needs(causal=None, extra_tokens=extra_tokens, full_canvas=True, verifies=verifies)
