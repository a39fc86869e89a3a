"""Masked diffusion on one sequence that holds the prompt and the text, as published models do it.

Only the text is masked (Nie et al., 2025). Attention is full, or causal over blocks (Arriola et
al., 2025). Those are counted from the prompt's first token, so that its tail shares a block with
the text's beginning.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import schedules
from jaxdiff.diffusion.mask_groups import reading_windows
from jaxdiff.ops.vocabulary_head import cross_entropy
from jaxdiff.types import Batch, Canvas, Estimate, Head, Hidden, Keys, Network, Places, Task, Tokens
from jaxdiff.utils import token_rows
from jaxdiff.utils.integers import ceil_divide
from jaxdiff.utils.randomness import fold, uniform


def head_of(task: Task, net: Network) -> Head:
    """Returns the vocabulary projection, with no probability for a token that it never learned."""
    head = net.head()
    unlearned = jnp.array(task.stock.unlearned if task.stock else (), jnp.int32)
    return dataclasses.replace(head, bias=head.bias.at[unlearned].set(-jnp.inf))


def read_full(
    net: Network, source: Tokens, noisy: Tokens, shifted: bool, dropout: Keys | None = None
) -> Hidden:
    """Returns the state that predicts each place of `noisy`, when every token sees all others."""
    sequence = token_rows.concatenate(source, noisy)
    hidden = net.decode(net.encode(token_rows.empty_like(source)), sequence, dropout=dropout)
    places = source.length[:, None] + jnp.arange(noisy.ids.shape[1])
    return token_rows.take(hidden, places - shifted)


def read_blocks(
    net: Network, source: Tokens, clean: Canvas, noisy: Canvas, size: int, dropout: Keys | None
) -> Hidden:
    """Returns the state at each place of `noisy`, whose blocks each see the clean ones before.

    One call reads the clean sequence, and then the noisy one from the text's first block on.
    """
    width = clean.shape[1]
    clean_ids = token_rows.concatenate(source, token_rows.whole(clean)).ids
    noisy_ids = token_rows.concatenate(source, token_rows.whole(noisy)).ids
    tail = source.length[:, None] % size
    clean_places = jnp.broadcast_to(jnp.arange(clean_ids.shape[1]), clean_ids.shape)
    noisy_places = source.length[:, None] - tail + jnp.arange(width + size - 1)
    ids = jnp.concatenate([clean_ids, token_rows.take(noisy_ids, noisy_places)], axis=1)
    places = jnp.concatenate([clean_places, noisy_places], axis=1)

    is_clean = jnp.arange(ids.shape[1]) < clean_ids.shape[1]
    asking = places[:, :, None] // size
    seen = places[:, None] // size
    in_own_block = (seen == asking) & (is_clean == is_clean[:, None])
    visible = in_own_block | ((seen < asking) & is_clean)

    memory = net.encode(token_rows.empty_like(source))
    hidden, _ = reading_windows(net)(memory, ids, places, visible, dropout=dropout)
    return token_rows.take(hidden, clean_ids.shape[1] + tail + jnp.arange(width))


def gold_canvas(task: Task, batch: Batch, block_size: int) -> Canvas:
    """Returns `y </s> </s> …`, wide enough for the whole of the block in which it ends.

    In a chat the first of those is the end of a turn, as the prompt's own turns have it. After a
    target that was cut there are only masks.
    """
    source, target = batch.source, batch.target
    end = jnp.full_like(target.length, task.vocabulary.eos)
    for token in task.ends[1:]:
        end = jnp.where((token_rows.in_use(source) & (source.ids == token)).any(axis=1), token, end)
    ids = jnp.pad(target.ids, ((0, 0), (0, max(block_size, 1))))
    filled = token_rows.fill_with_end(Tokens(ids, target.length), task.vocabulary).ids
    ended = filled.at[jnp.arange(len(ids)), target.length].set(end)
    return jnp.where(batch.known(ids.shape[1]), ended, task.vocabulary.mask_id)


def block_numbers(source: Tokens, width: int, block_size: int) -> Int[Array, "batch canvas"]:
    """Returns the block of each place of the text, from 0. With no `block_size` there is one."""
    if not block_size:
        return jnp.zeros((len(source.ids), width), jnp.int32)
    return (source.length[:, None] % block_size + jnp.arange(width)) // block_size


@dataclasses.dataclass(frozen=True)
class JointDiffusion:
    """The loss and the bound of `mdm` under `method.joint`."""

    task: Task
    net: Network
    block_size: int
    shifted: bool

    def token_losses(
        self, source: Tokens, gold: Tokens, masked: Places, dropout: Keys | None = None
    ) -> Float[Array, "batch canvas"]:
        """Returns −log p(x_i | x_t) where `masked`, and 0 elsewhere."""
        noisy = jnp.where(masked, self.task.vocabulary.mask_id, gold.ids)
        if self.block_size:
            hidden = read_blocks(self.net, source, gold.ids, noisy, self.block_size, dropout)
        else:
            hidden = read_full(self.net, source, gold._replace(ids=noisy), self.shifted, dropout)
        return cross_entropy(hidden, head_of(self.task, self.net), gold.ids, masked)

    def loss(self, batch: Batch, keys: Keys, weight_offset: float) -> Float[Array, "batch"]:
        """Returns −Σ_masked log p(x_i | x_t) / (t + ε), at a uniform t for each block.

        The end tokens that fill the last block count too. From them it learns how long a text is.
        """
        gold = gold_canvas(self.task, batch, self.block_size)
        width = gold.shape[1]
        block = block_numbers(batch.source, width, self.block_size)
        blocks = ceil_divide(width, self.block_size or width) + 1
        t = token_rows.take(schedules.training_time(fold(keys, "time"), blocks), block)
        is_scored = block <= token_rows.take(block, batch.target.length[:, None])
        masked = is_scored & batch.known(width) & (uniform(fold(keys, "mask"), width) >= 1 - t)
        dropout = fold(keys, "dropout")
        losses = self.token_losses(batch.source, token_rows.whole(gold), masked, dropout)
        return (losses / (t + weight_offset)).sum(axis=1)

    def likelihood(self, batch: Batch) -> Estimate:
        """Returns the estimate of a bound on −log p(text | prompt, the text's length).

        A block with L places of text has k masks among them, k uniform on 1 … L, and adds
        −L/k · Σ_masked log p(x_i | x_t) (Ou et al., 2025). The rest of the last block stays masked.
        """
        ids = gold_canvas(self.task, batch, self.block_size)
        gold = Tokens(ids, batch.target.length + batch.has_end)
        is_scored: Bool[Array, "batch canvas"] = token_rows.in_use(gold)
        block = block_numbers(batch.source, ids.shape[1], self.block_size)
        same_block = (block[:, :, None] == block[:, None]) & is_scored[:, None]
        places = same_block.sum(axis=2)

        def estimate(keys: Keys, level: Float[Array, "batch"]) -> Float[Array, "batch"]:
            count = jnp.maximum(jnp.ceil(level[:, None] * places), 1)
            draws = uniform(fold(keys, "mask"), ids.shape[1])
            rank = (same_block & (draws[:, None] < draws[:, :, None])).sum(axis=2)
            losses = self.token_losses(batch.source, gold, ~is_scored | (rank < count))
            return (places / count * losses).sum(axis=1, where=is_scored)

        return estimate
