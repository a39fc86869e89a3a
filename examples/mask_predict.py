"""A method of one's own: Mask-Predict's loss (Ghazvininejad et al., 2019), on the quick start.

python -m jaxdiff.main --config=examples/mask_predict.py
"""

import functools
from dataclasses import dataclass

import jax.numpy as jnp

from jaxdiff import research
from jaxdiff.configs import quickstart


@dataclass(frozen=True)
class Options(research.TokenChoice):  # The fields become the config's `sample` section.
    steps: int = 8


def loss(method, task, net, batch, keys, progress):
    """The mean of −log p(token) over the masks, whose share is uniform from `least_masked` to 1."""
    gold = research.terminate(batch.target, task.vocabulary).ids  # y </s> <pad>…
    share = 1 - (1 - method.least_masked) * research.uniform(research.fold(keys, "share"))
    kept = research.survivors(research.fold(keys, "mask"), 1 - share, gold.shape[1])
    memory = net.encode(batch.source, research.fold(keys, "encoder"))
    canvas = jnp.where(kept, gold, task.vocabulary.mask)
    hidden = net.decode(memory, whole(canvas), dropout=research.fold(keys, "dropout"))
    losses = jnp.where(kept, 0.0, research.cross_entropy(hidden, net.head(), gold))
    return research.Loss(losses.sum(axis=1), (~kept).sum(axis=1), terms={}, counts={})


def sampler(method, task, net, prompt, options):
    """Starts from masks. The source is encoded here, once for all steps."""
    vocabulary = task.vocabulary
    memory = net.encode(prompt.source)
    head = research.forbid(net.head(), [vocabulary.mask, vocabulary.bos])
    return research.Sampler(
        steps=options.steps,
        init=lambda: jnp.full((len(prompt.source.ids), task.room + 1), vocabulary.mask, jnp.int32),
        step=functools.partial(step, net, memory, head, options, vocabulary.mask),
        finish=lambda canvas: research.read_output(canvas, vocabulary),
    )


def step(net, memory, head, options, mask, canvas, index, keys):
    """Step i of N fills the canvas from the left, up to (i + 1)/N of its width."""
    width = canvas.shape[1]
    wanted = (canvas == mask) & (jnp.arange(width) * options.steps < (index + 1) * width)
    tokens = options.choose_where(keys, wanted, net.decode(memory, whole(canvas)), head)
    return jnp.where(wanted, tokens, canvas)


def whole(canvas):
    """On a canvas, padding is read and predicted like any other token."""
    return research.Tokens(canvas, jnp.full(len(canvas), canvas.shape[1]))


@research.register_method("mask_predict")
@dataclass(frozen=True)
class MaskPredict:
    least_masked: float = 0.1  # The fields become the config's `method` section.

    title = "Mask-Predict's loss, sampled in blocks from the left"
    needs = research.Needs(extra_tokens=("mask",), full_canvas=True)
    options = Options
    loss = loss
    sampler = sampler


def get_config(words=""):
    config = quickstart.get_config("mask_predict")
    config.sample.greedy = True
    return config
