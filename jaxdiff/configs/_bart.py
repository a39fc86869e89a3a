"""Fine-tuning BART: Asada and Miwa's recipe, and presets for two CPU cores.

Their settings are the package's defaults, so each line here is a departure from them.
"""

from ml_collections import ConfigDict

from jaxdiff.config import freeze, from_words, make_method, split_words
from jaxdiff.errors import require

PAPER_CANVAS = 128


def fine_tuning(
    words: str, *, steps: int, canvas: int, others: tuple[str, ...] = ()
) -> tuple[ConfigDict, bool]:
    """Returns a config for any method on BART, and whether it is `small`."""
    config, small = from_words(words, method="two_step", others=others)
    needs = make_method(config).needs
    config.model.pretrained = "facebook/bart-base"
    config.model.attention_dropout = 0.0  # Any other value rules out fused attention.
    config.data.max_target_len = canvas  # Most of the paper's canvas would be padding.
    config.train.steps = steps
    if needs.causal or needs.infills:
        config.sample.greedy = True
    if needs.infills and "weight_offset" in config.method:
        config.method.weight_offset = 0.05
        config.sample.steps = 4 * canvas
    if small:
        _shrink_budget(config)
    return config, small


def paper_task(
    words: str, *, steps: int, canvas: int, questions: bool = False
) -> tuple[ConfigDict, bool]:
    """`fine_tuning` on one of the paper's four tasks. The word `paper` keeps its recipe."""
    config, small = fine_tuning(words, steps=steps, canvas=canvas, others=("paper",))
    config.eval.rouge_l = "coco" if questions else "rouge-score"
    config.eval.meteor = questions
    # The paper cuts them for its scores too. A CPU saves most of its time for a text.
    config.data.cut_sources = small or is_paper(words)
    if is_paper(words):
        _as_published(config, small)
    elif small and config.method.name == "two_step":
        _for_few_passes(config, tolerance=0.75 if questions else 1.5)
    elif small:
        decode_left_to_right(config)
    return config, small


def is_paper(words: str) -> bool:
    """Returns whether the recipe is asked for as published."""
    return "paper" in split_words(words)


def decode_left_to_right(config: ConfigDict) -> None:
    """Stays close to BART's own objective, and writes by `verified` where the method can."""
    if "shifted" in config.method:
        config.method.shifted = True
    if "objective" in config.method:
        config.method.update(objective="cross_entropy", own_prediction="never")
        config.method.update(final_mask_rate=0.002, replace_probability=0.0)
        config.sample.update(steps=256, lookahead=3)  # for `confidence`, to go on until it settles
    if freeze(config).verifies:
        config.sample.sampler = "verified"


def _shrink_budget(config: ConfigDict) -> None:
    """For minutes of training. The loss and the sampler stay as they are."""
    config.data.max_source_len = 128
    config.train.update(steps=260, batch_size=8, microbatch_size=8, length_buckets=2)
    # Adapters save a third of a step's products, and want a higher rate.
    config.train.update(lora_rank=16, learning_rate=1e-3, freeze_embeddings=True)
    config.model.dropout = 0.0  # So short a run cannot overfit.
    config.train.update(log_every=10, checkpoint_every=50)
    config.eval.max_examples = 200


def _as_published(config: ConfigDict, small: bool) -> None:
    require(
        config.method.name in ("two_step", "arm"),
        "The word paper goes with two_step, or with its baseline arm.",
    )
    if config.method.name == "two_step":
        config.sample.sampler = "ddim"
    if not small:
        config.data.max_target_len = PAPER_CANVAS
        config.model.attention_dropout = 0.1
    elif config.method.name == "two_step":
        config.sample.steps = 8  # The paper's 200 passes would take longer than the training.


def _for_few_passes(config: ConfigDict, tolerance: float) -> None:
    """The paper's noise and two-step loss, with what lets minutes of training write well."""
    # BART has only ever predicted the next token, and would spend the run unlearning that.
    config.method.shifted = True
    # CTC needs far longer to write a sentence.
    config.method.objective = "cross_entropy"
    # Adds the loss of the clean text, without which the two-step loss teaches it to stutter, and
    # that of two masks after a prefix, which is what the sampler shows it.
    config.method.draft_masks = 2
    # DDIM masks at random, and so keeps neighbours that were guessed apart and do not agree.
    config.sample.update(sampler="jacobi", lookahead=-1, tolerance=tolerance)
    # On a CPU a large batch can afford no guesses, and would be written from left to right.
    config.eval.batch_size = 1
