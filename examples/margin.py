"""A sampler of one's own: unmask where the best token leads the second by most (Kim et al., 2025).

python -m jaxdiff.main --mode=eval --config=examples/margin.py --model=runs/quickstart \
  --sampler=margin --output=runs/margin
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxdiff import research


@research.register_sampler("margin")
@dataclass(frozen=True)
class Margin(research.CanvasSampler):
    greedy: bool = True  # Its fields are its options, beside `steps`, `temperature` and the like.

    def step(self, model, canvas, index, keys):
        """Step i of N unmasks 1/(N − i) of the masks: those with the largest p₁ − p₂."""
        masked = canvas == model.mask
        hidden = model.read(canvas)
        best_two, _ = jax.lax.top_k(jax.nn.softmax(model.logits(hidden)), 2)
        margin = jnp.where(masked, best_two[..., 0] - best_two[..., 1], -1.0)
        rank = (-margin).argsort(axis=1).argsort(axis=1)
        count = masked.sum(axis=1, keepdims=True) / (self.steps - index)
        revealed = masked & (rank < count)
        return jnp.where(revealed, model.choose(self, keys, revealed, hidden), canvas)

    def done(self, model, canvas):
        return (canvas != model.mask).all(axis=1)
