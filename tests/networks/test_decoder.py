"""The one network call: a window at each row's own position, against a pass over the whole row."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import random_params, tokens_of

from jaxdiff import networks
from jaxdiff.networks.bart import BartSpec
from jaxdiff.networks.gpt2 import Gpt2Spec
from jaxdiff.networks.layers import Runtime
from jaxdiff.networks.llama import Qwen3Spec
from jaxdiff.networks.rotary import RotarySpec
from jaxdiff.networks.t5 import T5Spec
from jaxdiff.utils import token_rows

ROTARY = RotarySpec(
    vocabulary=12,
    width=16,
    heads=2,
    layers=2,
    causal=True,
    timed=False,
    scalar_head=False,
    source_sees_target=False,
    neighbours=True,
    source_positions=8,
)
SHALLOW = dataclasses.replace(ROTARY, shallow_source=True)
SOURCES = [[3, 4, 5], [6]]
CASES = {
    "bart": (BartSpec(12, 16, 2, 32, 1, 2, 8, causal=True), SOURCES),
    "gpt2": (Gpt2Spec(12, 16, 2, 2, 16), SOURCES),
    "qwen3": (Qwen3Spec(12, 16, 4, 2, 8, 24, 2, 16), SOURCES),
    "t5": (T5Spec(12, 16, 2, 4, 24, 1, 2), SOURCES),
    "rotary": (ROTARY, SOURCES),
    "rotary with a shallow source": (SHALLOW, SOURCES),
    "rotary without a source": (ROTARY, [[], []]),
}
IDS = np.array([[2, 0, 7, 8, 9, 5], [2, 0, 4, 4, 11, 3]])
SLOTS = np.arange(8)


@functools.cache
def states(case):
    """Of IDS, in each way of reading them."""
    spec, sources = CASES[case]

    def read(params):
        net = networks.bind(spec, Runtime(), params)
        memory = net.encode(tokens_of(sources, 2 * len(sources[0])))
        empty = net.start_cache(memory, len(SLOTS))

        def causally(cache, ids, positions):
            return net(memory, ids, positions, positions[..., None] >= SLOTS, cache)

        def step(cache, position):
            return net.extend(memory, cache, jnp.array(IDS)[:, position], position)[::-1]

        # Row 0 accepts one token of these drafts, and row 1 three.
        drafts = np.where(np.arange(6) < [[1], [3]], IDS, 10)
        _, cache = causally(empty, drafts, np.arange(6)[None])
        positions = np.array([[1], [3]]) + np.arange(3)
        window, _ = causally(cache, np.take_along_axis(IDS, positions, axis=1), positions)

        # Two blocks of three, each of which sees itself and what is before it.
        blocks = (np.arange(6)[:, None] // 3 >= SLOTS // 3)[None]
        _, cache = net(memory, IDS[:, :3], np.arange(3)[None], blocks[:, :3], empty)
        return {
            "whole": net.decode(memory, token_rows.whole(IDS)),
            "steps": jax.lax.scan(step, empty, jnp.arange(6))[1].swapaxes(0, 1),
            "window": window,
            "blocks": net(memory, IDS, np.arange(6)[None], blocks[..., :6])[0],
            "last block": net(memory, IDS[:, 3:], np.arange(3, 6)[None], blocks[:, 3:], cache)[0],
        }

    return jax.device_get(jax.jit(read)(random_params(spec)))


@pytest.mark.parametrize("case", CASES)
def test_a_step_at_a_time_gives_the_states_of_a_full_pass(case):
    np.testing.assert_allclose(states(case)["steps"], states(case)["whole"], atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_a_window_at_each_rows_position_replaces_rejected_drafts(case):
    whole = states(case)["whole"]
    np.testing.assert_allclose(states(case)["window"], [whole[0, 1:4], whole[1, 3:]], atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_a_cached_block_gives_the_states_of_a_pass_under_a_block_mask(case):
    found = states(case)
    np.testing.assert_allclose(found["last block"], found["blocks"][:, 3:], atol=1e-5)
    assert not np.allclose(found["blocks"][:, 3], found["whole"][:, 3], atol=1e-5)


def test_a_source_that_sees_the_target_takes_a_mask_for_each_query_too():
    spec = RotarySpec(12, 16, 2, 2, False, False, False, True, True, 0)

    @jax.jit
    def both(params):
        net = networks.bind(spec, Runtime(), params)
        memory = net.encode(tokens_of(SOURCES, 4))
        tokens = tokens_of([[2, 7, 8], [2, 4]], 4)
        mask = jnp.repeat(token_rows.in_use(tokens)[:, None], 4, axis=1)
        return net.decode(memory, tokens), net(memory, tokens.ids, np.arange(4)[None], mask)[0]

    np.testing.assert_allclose(*both(random_params(spec)), atol=1e-5)


def test_in_a_shallow_source_a_token_reaches_only_its_neighbours():
    def moved(spec):
        net = networks.bind(spec, Runtime(), jax.tree.map(jnp.asarray, random_params(spec)))
        one, other = net.encode(tokens_of([[3, 4, 5, 6], [9, 4, 5, 6]], 4)).layers[1].values
        return (np.abs(one - other).max(axis=(0, 2)) > 1e-5).tolist()

    assert moved(SHALLOW) == [True, True, False, False]
    assert moved(ROTARY) == [True] * 4
