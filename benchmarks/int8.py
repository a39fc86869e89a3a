"""How far int8 moves a stock model's predictions of real text from float32's.

The text is cut into chunks of 256 tokens, and the second half of each is scored, as
`llama-perplexity --kl-divergence -c 256` does. An encoder-decoder has the first half as its source.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

import jaxdiff
from benchmarks.language_model import MODEL
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.ops.vocabulary_head import forbid, logits
from jaxdiff.types import Params, Tokens

CHUNK = 256


@functools.partial(jax.jit, static_argnames="spec")
def predictions(
    spec: ModelSpec, params: Params, chunk: Int[Array, "length"]
) -> Float[Array, "scored vocabulary"]:
    """log p(the next token), after each token of the second half but the last."""
    first, second = (Tokens(x[None], jnp.array([len(x)])) for x in jnp.split(chunk, 2))
    if spec.network_spec.has_encoder:
        first = first._replace(ids=first.ids.at[0, -1].set(spec.task.vocabulary.eos))
        second = second._replace(ids=second.ids.at[0, 0].set(spec.task.opening[0]))
    net = spec.network(params)
    hidden = net.decode(net.encode(first), second)[0, :-1]
    return jax.nn.log_softmax(logits(hidden, forbid(net.head(), spec.task.added_tokens)))


def compare(name: str, text: str, chunks: int) -> tuple[float, float]:
    """Returns the share of equal top tokens, and the mean of KL(float32 ‖ int8)."""
    model = jaxdiff.load(name)
    ids = np.reshape(model.tokenizer.encode([text])[0][: chunks * CHUNK], (chunks, CHUNK))
    forms = [model.loaded.packed(quantize) for quantize in ("none", "int8")]
    same, divergence = [], []
    for chunk in ids:
        exact, rounded = (predictions(model.loaded.sampling_spec, x, chunk) for x in forms)
        same.append(exact.argmax(axis=1) == rounded.argmax(axis=1))
        divergence.append(jnp.nansum(jnp.exp(exact) * (exact - rounded), axis=1))
    return float(np.mean(same)), float(np.mean(divergence))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.int8", description=__doc__)
    add: Callable[..., Any] = parser.add_argument
    add("--text", type=Path, required=True, help="a file of plain text")
    add("--models", nargs="+", default=[MODEL, "distilbert/distilgpt2", "google/flan-t5-small"])
    add("--chunks", type=int, default=40)
    args = parser.parse_args(argv)
    print("| Model | The same top token | Mean KL divergence |\n|---|---|---|")
    for name in args.models:
        same, divergence = compare(name, args.text.read_text("utf-8"), args.chunks)
        print(f"| {name} | {same:.1%} | {divergence:.5f} |", flush=True)


if __name__ == "__main__":
    main()
