"""Connectionist temporal classification over a large vocabulary."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from jaxdiff.ops import vocabulary_head
from jaxdiff.types import Head, Hidden, Tokens
from jaxdiff.utils import token_rows


def ctc_loss(
    hidden: Hidden, head: Head, labels: Tokens, blank: int
) -> tuple[Float[Array, "batch"], Bool[Array, "batch"]]:
    """Returns each row's negative log-likelihood, and whether its labels fit the frames.

    The loss is −log Σ_a Π_t p(a_t), over the alignments a that collapse to the labels (Graves et
    al., 2006). It is 0 where they do not fit.
    """
    used = token_rows.in_use(labels)
    blanks_needed = (token_rows.repeats(labels.ids) & used).sum(axis=1)
    fits = labels.length + blanks_needed <= hidden.shape[1]

    # Only the columns of the blank and of the row's labels are needed. Equal labels must share one.
    scores = vocabulary_head.logits_among(hidden, head, token_rows.prepend(blank, labels).ids)
    columns = 1 + (labels.ids[:, :, None] == labels.ids[:, None, :]).argmax(axis=-1)
    # optax gathers by a matmul, which a GPU would round.
    with jax.default_matmul_precision("highest"):
        loss = optax.ctc_loss(
            scores, jnp.zeros(hidden.shape[:2]), columns, (~used).astype(jnp.float32)
        )

    # optax normalised over those columns. Every alignment takes one symbol a frame, so the fix is
    # additive.
    correction = vocabulary_head.log_normalizer(hidden, head) - jax.nn.logsumexp(scores, axis=-1)
    return jnp.where(fits, loss + correction.sum(axis=1), 0.0), fits
