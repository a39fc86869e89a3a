"""Block diffusion (Arriola et al., 2025): left to right over blocks, masked diffusion within one.

With u = `<s> y </s> …` and blocks of B, the window of block b is u_{bB} … u_{bB+B}: the clean token
before the block, and the block under its masks. A window sees itself and the clean text before it.
The clean text is read left to right, so that its keys and values can be kept.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxdiff.diffusion.mask_groups import reading_windows
from jaxdiff.types import Canvas, Hidden, Keys, Memory, Network, Task
from jaxdiff.utils import token_rows


def size_within(task: Task, block_size: int) -> int:
    """Returns the size of a block, which is at most the canvas. A `block_size` of 0 is that."""
    return min(block_size or task.room + 1, task.room + 1)


def layout(
    blocks: int, size: int
) -> tuple[
    Int[np.ndarray, "tokens"], Bool[np.ndarray, "tokens"], Bool[np.ndarray, "tokens tokens"]
]:
    """Returns each token's place in u, whether it is clean, and the mask, to read all blocks.

    Each window is followed by the clean tokens that the next one needs, so that more blocks only
    add tokens at the end.
    """
    block, offset = np.divmod(np.arange(blocks * (2 * size + 1) - size), 2 * size + 1)
    is_clean = offset > size
    place = block * size + offset - is_clean * (size + 1)
    clean_sees = is_clean & (place <= place[:, None])
    window_sees = np.where(is_clean, block < block[:, None], block == block[:, None])
    return place, is_clean, np.where(is_clean[:, None], clean_sees, window_sees)


def read_all(
    task: Task,
    net: Network,
    memory: Memory,
    clean: Canvas,
    noisy: Canvas,
    size: int,
    shifted: bool,
    dropout: Keys | None = None,
) -> Hidden:
    """Returns the state that predicts each place of `noisy`, which has whole blocks of `size`."""
    blocks = clean.shape[1] // size
    place, is_clean, visible = layout(blocks, size)
    is_noisy = ~is_clean & (np.arange(len(place)) % (2 * size + 1) > 0)
    clean_u, noisy_u = (_with_start(task, canvas) for canvas in (clean, noisy))
    ids = jnp.where(is_noisy, noisy_u[:, place], clean_u[:, place])
    last = task.room + 1  # The last block may reach past the canvas.
    positions = jnp.minimum(place, last)[None]
    mask = jnp.asarray(visible & (place <= last))[None]
    hidden, _ = reading_windows(net)(memory, ids, positions, mask, dropout=dropout)
    return hidden[:, np.flatnonzero(is_noisy) - shifted]


def _with_start(task: Task, canvas: Canvas) -> Int[Array, "batch canvas+1"]:
    return token_rows.prepend(task.vocabulary.bos, token_rows.whole(canvas)).ids
