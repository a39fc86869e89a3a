"""Two-step mask diffusion (Asada and Miwa, 2025)."""

from dataclasses import dataclass, field
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import noising, schedules
from jaxdiff.errors import require, require_choice
from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.ctc import ctc_loss
from jaxdiff.ops.skipping import argmax_where, decode_rows
from jaxdiff.sampling import confidence, exposure_bias
from jaxdiff.sampling.confidence import Canvas, Places, UnmaskingOptions
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import (
    Batch,
    Head,
    Hidden,
    Keys,
    Loss,
    Needs,
    Network,
    Output,
    Prompt,
    Sampler,
    Task,
    Tokens,
    Vocabulary,
)
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, uniform


@dataclass(frozen=True)
class TwoStepOptions(UnmaskingOptions):
    samplers: ClassVar[tuple[str, ...]] = ("ddim", "paper", "confidence")  # The first two are one sampler.

    steps: int = 200
    merge_repeats: bool = False
    greedy: bool = field(default=True, metadata={"sampler": "confidence"})

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 1, "steps must be at least 1.")
        require(self.greedy or self.sampler == "confidence", "greedy can be false only with sampler=confidence.")


@dataclass(frozen=True)
class TwoStep:
    title: ClassVar[str] = "Two-step mask diffusion (Asada and Miwa, 2025)"
    options: ClassVar[type] = TwoStepOptions

    objective: str = "ctc"
    own_prediction: str = "linear"  # how p_k, the chance of training on the first pass's output, grows
    second_mask: str = "same"
    timesteps: int = 1000
    final_mask_rate: float = 0.005
    replace_probability: float = 0.1
    shifted: bool = False  # position i reads token i - 1, as in pretraining

    def __post_init__(self) -> None:
        require_choice("method.objective", self.objective, ("ctc", "cross_entropy"))
        require_choice("method.own_prediction", self.own_prediction, ("linear", "always", "never"))
        require_choice("method.second_mask", self.second_mask, ("same", "fresh"))
        require(self.timesteps >= 1, "method.timesteps must be at least 1.")
        require(0 < self.final_mask_rate <= 1, "method.final_mask_rate must be above 0 and at most 1.")
        require(0 <= self.replace_probability <= 1, "method.replace_probability must be from 0 to 1.")

    @property
    def needs(self) -> Needs:
        extra_tokens = ("mask", "blank") if self.objective == "ctc" else ("mask",)
        return Needs(causal=None, extra_tokens=extra_tokens, full_canvas=True)

    def loss(self, task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]) -> Loss:
        vocabulary, head = task.vocabulary, net.head()
        gold = self._gold(batch.target, vocabulary)
        memory = net.encode(batch.source, fold(keys, "encoder"))

        def denoise(text: Canvas, kept: Places, keys: Keys, rows: Bool[Array, "batch"] | None = None) -> Hidden:
            masked = _mask(text, kept, vocabulary)
            noisy = noising.replace_randomly(fold(keys, "replace"), masked, self.replace_probability, vocabulary)
            return decode_rows(rows, net, memory, self._inputs(noisy, vocabulary), dropout=fold(keys, "dropout"))

        keep_probability = schedules.keep_probabilities(self.timesteps, self.final_mask_rate)
        t = jax.vmap(lambda key: jax.random.randint(key, (), 1, self.timesteps + 1))(fold(keys, "time"))
        first_kept = kept = noising.survivors(fold(keys, "mask"), keep_probability[t], gold.ids.shape[1])
        if self.second_mask == "fresh":
            kept = noising.survivors(fold(keys, "second mask"), keep_probability[t - 1], gold.ids.shape[1])

        text, p_k = gold.ids, progress if self.own_prediction == "linear" else float(self.own_prediction == "always")
        if self.own_prediction != "never":
            own = uniform(fold(keys, "own")) < p_k
            first_pass = denoise(gold.ids, first_kept, fold(keys, "first pass"), own)
            guess = argmax_where(own[:, None] & kept, *jax.lax.stop_gradient((first_pass, head)))
            text = jnp.where(own[:, None], guess, gold.ids)
        hidden = denoise(text, kept, fold(keys, "second pass"))

        (total, counts), weight = _score(hidden, head, gold, vocabulary), jnp.ones(len(text))
        return Loss(total, weight, {"p_k": p_k * weight}, counts)

    def path_losses(self, task: Task, net: Network, batch: Batch, keys: Keys) -> Float[Array, "2 batch"]:
        vocabulary, gold, memory = (
            task.vocabulary,
            self._gold(batch.target, task.vocabulary),
            net.encode(batch.source),
        )
        sampler = self.sampler(
            task, net, exposure_bias.blank_prompt(task, batch.source), TwoStepOptions(exposure_bias.STEPS)
        )
        own, mask = exposure_bias.random_draft(sampler, keys), vocabulary.mask
        assert mask is not None

        def score(text: Canvas) -> Array:
            hidden = net.decode(memory, self._inputs(_mask(text, own != mask, vocabulary), vocabulary))
            return _score(hidden, net.head(), gold, vocabulary)[0]

        return jax.lax.map(score, jnp.stack([own, gold.ids]))

    def sampler(self, task: Task, net: Network, prompt: Prompt, options: TwoStepOptions) -> Sampler:
        vocabulary, mask, width = task.vocabulary, task.vocabulary.mask, task.room + 2
        assert mask is not None
        ctc = vocabulary.blank is not None
        memory, head = options.encode(net, prompt), vocabulary_head.forbid(net.head(), [mask])
        keep_probability = schedules.keep_probabilities(self.timesteps, self.final_mask_rate)
        # A step draws the next one's mask, so that it need not predict the tokens about to be hidden.
        keep_next = jnp.append(keep_probability[schedules.strided_times(self.timesteps, options.steps)[1:]], 1.0)
        blank = jnp.full((len(prompt.source.ids) * options.candidates, width), mask, jnp.int32)

        def read(guess: Canvas, rows: Bool[Array, "batch"] | None = None) -> Hidden:
            return decode_rows(rows, net, memory, self._inputs(_mask(guess, jnp.array(True), vocabulary), vocabulary))

        def predict(shown: Canvas, wanted: Places, keys: Keys) -> tuple[Canvas, Array]:
            return TokenChoice(greedy=options.greedy).choose_with_confidence(
                keys, wanted, read(shown, wanted.any(axis=1)), head
            )

        def step(guess: Canvas, index: Int[Array, ""], keys: Keys) -> Canvas:
            kept = noising.survivors(keys, keep_next[index], width)
            return jnp.where(kept, argmax_where(kept, read(guess), head), mask)

        def finish(guess: Canvas) -> Output:
            keep = token_rows.is_text(guess, vocabulary)
            if ctc or options.merge_repeats:
                keep &= ~token_rows.repeats(guess)
            if not ctc:
                keep &= token_rows.before_end(guess, vocabulary)
            return Output(token_rows.compact(guess, keep, vocabulary.pad), ~token_rows.has_end(guess, vocabulary))

        if options.sampler == "confidence":
            return confidence.by_confidence(options, options.steps, blank, vocabulary, predict, finish, revises=True)
        return Sampler(options.steps, lambda: blank, step, finish, None, token_rows.whole, options.candidates)

    def _gold(self, target: Tokens, vocabulary: Vocabulary) -> Tokens:
        framed = token_rows.frame(target, vocabulary)
        return token_rows.fill_with_end(framed, vocabulary) if self.shifted else framed

    def _inputs(self, text: Canvas, vocabulary: Vocabulary) -> Tokens:
        """BART's decoder starts from `</s>`."""
        return (
            token_rows.prepend(vocabulary.eos, token_rows.whole(text[:, :-1]))
            if self.shifted
            else token_rows.whole(text)
        )


def _score(hidden: Hidden, head: Head, gold: Tokens, vocabulary: Vocabulary) -> tuple[Array, dict[str, Array]]:
    if vocabulary.blank is None:
        return vocabulary_head.cross_entropy(hidden, head, gold.ids).mean(axis=1), {}
    total, fits = ctc_loss(hidden, head, gold, vocabulary.blank)
    return total / gold.length, {"ctc_impossible_rows": ~fits}


def _mask(text: Canvas, kept: Places, vocabulary: Vocabulary) -> Canvas:
    """A predicted blank is always fed back as a mask."""
    assert vocabulary.mask is not None
    if vocabulary.blank is not None:
        kept = kept & (text != vocabulary.blank)
    return jnp.where(kept, text, vocabulary.mask)
