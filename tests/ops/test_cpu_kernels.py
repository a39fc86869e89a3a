"""Each instruction set against NumPy in float64, or the plain JAX version. See `make sanitize`."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxdiff.networks import layers
from jaxdiff.ops import cpu, projection
from jaxdiff.ops.attention import KeysValues, Paged, attend
from jaxdiff.ops.cpu import attention, int16, panels, rows

pytestmark = pytest.mark.skipif(not cpu.is_built(), reason="There was no C++ compiler.")
PLAIN, KERNELS = layers.Runtime(), layers.Runtime(cpu_kernels=True, attention="cpu")


def normal(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


def on_each_set(function, *arguments):
    """The function's result under each instruction set that this processor has."""
    compiled = jax.jit(function)
    results = [
        jax.device_get(compiled(*arguments)) for name in cpu.INSTRUCTION_SETS if cpu.use(name)
    ]
    cpu.use()
    assert results
    return results


@pytest.mark.parametrize("dtype", panels.TYPES)
@pytest.mark.parametrize(
    "tokens, inputs, outputs", [(1, 1, 1), (13, 97, 65), (131, 33, 200), (203, 290, 421)]
)
def test_products_of_odd_shapes(dtype, tokens, inputs, outputs):
    weights = [normal(outputs, inputs), 1e-5 * normal(7, inputs)]  # The last are subnormal halves.
    stored = [np.float64(projection.dequantize(projection.pack(w, dtype, False))) for w in weights]
    packed = [projection.pack(w, dtype, True) for w in weights]
    x, bias = normal(tokens, inputs), normal(outputs)
    precision = 2e-3 if dtype == "int8" else 2e-5
    precision *= max(1, inputs / 50)
    for first, second in on_each_set(panels.project, x, packed, [bias, None]):
        np.testing.assert_allclose(first, x @ stored[0].T + bias, atol=precision)
        np.testing.assert_allclose(second, x @ stored[1].T, atol=1e-5 * precision)


@pytest.mark.parametrize("dtype", panels.TYPES)
def test_a_token_has_the_same_bits_whichever_others_are_wanted(dtype):
    matrix, x, bias = projection.pack(normal(40, 70), dtype, True), normal(14, 70), normal(40)
    wanted = np.tri(14, dtype=bool)[:, ::-1]

    def with_each_count(x):
        def project(flags):
            return panels.project(x, [dataclasses.replace(matrix, wanted=flags)], [bias])[0]

        return jax.vmap(project)(wanted)

    for outputs in on_each_set(with_each_count, x):
        np.testing.assert_array_equal(outputs, np.where(wanted[..., None], outputs[-1], bias))


@pytest.mark.parametrize("dtype", panels.TYPES)
def test_a_token_has_the_same_bits_among_many_as_among_few(dtype):
    matrix, x, bias = projection.pack(normal(70, 600), dtype, True), normal(200, 600), normal(70)

    def both_ways(x):
        return [panels.project(tokens, [matrix], [bias])[0][-5:] for tokens in (x, x[-5:])]

    for among_many, among_few in on_each_set(both_ways, x):
        np.testing.assert_array_equal(among_many, among_few)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tokens, inputs, outputs", [(1, 1, 1), (13, 97, 65), (203, 1100, 421)])
def test_int16_products_are_within_a_thousandth(tokens, inputs, outputs, transposed):
    sizes = 10.0 ** np.float32(np.arange(tokens) % 41 - 25)[:, None]  # as gradients differ
    x, weights = sizes * normal(tokens, inputs), normal(inputs, outputs)
    x[1::5] = 0

    def multiply(x, weights):
        return int16.matmul(x, int16.round_matrix(weights, transposed))

    for found in on_each_set(multiply, x, weights.T if transposed else weights):
        errors = (found - np.float64(x) @ weights) / sizes / inputs**0.5
        assert np.sqrt(np.mean(errors**2)) < 1e-3
        assert not found[1::5].any()


@pytest.mark.parametrize("tokens, inputs, outputs", [(1, 1, 1), (97, 13, 65), (1100, 203, 50)])
def test_int16_products_with_a_transpose(tokens, inputs, outputs):
    left, right = (
        normal(tokens, inputs) * np.float32(1 + np.arange(inputs)),
        normal(tokens, outputs),
    )
    for found in on_each_set(int16.transposed_matmul, left, right):
        errors = (found - np.float64(left.T) @ right) / (1 + np.arange(inputs))[:, None]
        assert abs(errors).max() < 2e-3 * tokens**0.5


@pytest.mark.parametrize("vector", [np.ones(512), np.eye(512)[3], -np.ones(1)])
def test_int16_products_of_parallel_vectors_do_not_overflow(vector):
    x = np.float32([vector, -vector])
    weights = np.float32(np.tile(vector[:, None], 16))
    for found in on_each_set(lambda x, w: int16.matmul(x, int16.round_matrix(w)), x, weights):
        np.testing.assert_allclose(found, x @ weights, rtol=1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("transposed", [False, True])
def test_rounding_to_int16_hides_no_divergence(bad, transposed):
    x, weights = normal(3, 32), normal(32, 32)
    x[1, 5] = weights[7, 7] = bad

    def multiply(x, weights):
        return int16.matmul(x, int16.round_matrix(weights, transposed))

    for found in on_each_set(multiply, x, weights):
        assert not np.isfinite(found[1]).any() and not np.isfinite(found[:, 7]).any()


def test_int8_neither_overflows_nor_loses_small_channels_beside_a_large_one():
    weights = np.ones((2, 64), np.float32)
    weights[1, 0] = 0
    x = np.float32([np.full(64, -3e30), [1000, *np.ones(63)], np.zeros(64)])
    for [y] in on_each_set(panels.project, x, [projection.pack(weights, "int8", True)], [None]):
        np.testing.assert_allclose(y, x @ weights.T, rtol=0.02)


@pytest.mark.parametrize(
    "batch, heads, shared, queries, keys, depth, mask_shape, has_bias",
    [
        (1, 1, 1, 1, 1, 1, (1, 1), False),
        (2, 6, 2, 7, 131, 20, (2, 7), False),
        (3, 2, 2, 19, 37, 64, (1, 19), True),
        (2, 18, 1, 1, 9, 6, (2, 1), True),
        (2, 2, 1, 3, 0, 8, (2, 1), False),
    ],
)
def test_attention(batch, heads, shared, queries, keys, depth, mask_shape, has_bias):
    q = 3 * normal(batch, heads, queries, depth)
    context = KeysValues(*normal(2, batch, shared, keys, depth))
    mask = normal(*mask_shape, keys) > 0
    mask[..., 1 : keys // 2] = False
    mask[..., :1] = True
    bias = normal(1, heads, queries, keys) if has_bias else None
    expected = jax.jit(attend)(q, context, mask, bias=bias)
    # What no query sees is never read.
    unseen = ~mask.any(axis=(0, 1))[:, None]
    spoilt = KeysValues(*(np.where(unseen, np.nan, x) for x in context))
    for found in on_each_set(functools.partial(attend, kernel="cpu", bias=bias), q, spoilt, mask):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "batch, heads, shared, queries, keys, depth, mask_shape",
    [(1, 1, 1, 1, 1, 1, (1, 1)), (2, 6, 2, 13, 131, 20, (2, 13)), (3, 2, 2, 70, 37, 64, (3, 1))],
)
def test_attentions_gradients(batch, heads, shared, queries, keys, depth, mask_shape):
    q = normal(batch, heads, queries, depth)
    context = KeysValues(*normal(2, batch, shared, keys, depth))
    mask = normal(*mask_shape, keys) > 0
    mask[..., -1] = True

    def with_gradients(kernel, q, context):
        mixed, backward = jax.vjp(lambda *x: attend(*x, mask, kernel=kernel), q, context)
        return jax.tree.leaves((mixed, backward(normal(*mixed.shape))))

    expected = jax.jit(functools.partial(with_gradients, "plain"))(q, context)
    for found in on_each_set(functools.partial(with_gradients, "cpu_training"), q, context):
        for ours, plain in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, plain, atol=3e-5)


@pytest.mark.parametrize("last_seen", [0, 87, 88, 255, 256, 343, 344, 599])
def test_attention_finds_the_last_key_of_a_mostly_empty_cache(last_seen):
    mask = np.zeros((1, 2, 600), bool)
    mask[0, 0, 0] = mask[0, 1, last_seen] = True
    keys, values = normal(2, 1, 1, 600, 4)
    for found in on_each_set(attention.attend, normal(1, 1, 2, 4), keys, values, mask):
        np.testing.assert_allclose(found[0, :, 0], values[0, 0, [0, last_seen]], atol=1e-6)


@pytest.mark.parametrize("count", [1, 9])
def test_attention_through_a_table_of_slots_is_that_on_each_rows_own_keys(count):
    slots = 1 + np.random.default_rng(0).permutation(699)[:600].reshape(2, 300).astype(np.int32)
    first = np.array([299, 40])  # The first row writes past its end.
    own, new = KeysValues(*normal(2, 2, 2, 300, 20)), KeysValues(*normal(2, 2, 2, count, 20))
    pool = np.zeros((2, 1, 2, 700, 20), np.float32)
    for row in range(2):
        pool[:, 0][:, :, slots[row]] = np.stack(own)[:, row]
        for before, written in zip(own, new, strict=True):
            before[row, :, first[row] : first[row] + count] = written[row, :, : 300 - first[row]]
    q = normal(2, 6, count, 20)
    mask = np.arange(300) <= first[:, None, None] + np.arange(count)[:, None]

    def paged(kernel, pool):
        return attend(q, Paged(*pool, slots).write(new, first), mask, kernel=kernel)

    plain = jax.jit(functools.partial(paged, "plain"))(pool)
    for found in (plain, *on_each_set(functools.partial(paged, "cpu"), pool)):
        np.testing.assert_allclose(found, attend(q, own, mask), atol=1e-5)


def test_a_query_that_sees_nothing_gets_zeros():
    mask = np.array([[[False] * 3, [False, True, False]]])
    keys, values = normal(2, 1, 1, 3, 4)
    for found in on_each_set(attention.attend, normal(1, 1, 2, 4), keys, values, mask):
        np.testing.assert_array_equal(found[0, :, 0], [np.zeros(4), values[0, 0, 1]])


@pytest.mark.parametrize("tokens, width", [(1, 3), (500, 77)])
@pytest.mark.parametrize("make", [layers.layer_norm, layers.rms_norm])
def test_norms(make, tokens, width):
    x = 5 + normal(1, tokens, width)
    plain, kernel = (make(width, runtime, nnx.Rngs(0), 0.1) for runtime in (PLAIN, KERNELS))
    state = jax.tree.map(lambda x: x + normal(width), nnx.state(plain))
    nnx.update(plain, state)
    nnx.update(kernel, state)
    expected = jax.jit(lambda x: plain(x))(x)
    for found in on_each_set(lambda x: kernel(x), x):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("shape, position_rows", [((2, 3, 1, 2), 2), ((3, 5, 70, 38), 1)])
def test_rope(shape, position_rows):
    x, positions = normal(*shape), np.int32(30 * abs(normal(position_rows, shape[2])))
    expected = jax.jit(functools.partial(layers.rotate, runtime=PLAIN))(x, positions)
    for found in on_each_set(functools.partial(layers.rotate, runtime=KERNELS), x, positions):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def with_wrong_panels(**changes):
    matrix = dataclasses.replace(projection.pack(normal(40, 70), "int8", True), **changes)
    return panels.project(normal(2, matrix.inputs), [matrix], [None])


Q, MASK = normal(2, 4, 3, 8), np.ones((2, 3, 3), bool)
WRONG = {
    "outputs": lambda: with_wrong_panels(outputs=65),
    "inputs": lambda: with_wrong_panels(inputs=97),
    "type": lambda: with_wrong_panels(dtype="bfloat16"),
    "scales": lambda: with_wrong_panels(scales=jnp.zeros((2, 2, 32), jnp.uint16)),
    "bias": lambda: panels.project(Q, [projection.pack(normal(5, 8), "int8", True)], [normal(4)]),
    "heads": lambda: attention.attend(Q, Q[:, :3], Q[:, :3], MASK),
    "values": lambda: attention.attend(Q, Q, Q[:, :, :2], MASK),
    "depth": lambda: attention.attend(Q, Q[..., :4], Q[..., :4], MASK),
    "mask": lambda: attention.attend(Q, Q, Q, MASK[:, :2]),
    "attention bias": lambda: attention.attend(Q, Q, Q, MASK, normal(1, 4, 3, 2)),
    "slot": lambda: attention.attend(Q, Q[:1], Q[:1], MASK, slots=jnp.full((2, 3), 3)),
    "negative slot": lambda: attention.attend(Q, Q[:1], Q[:1], MASK, slots=jnp.full((2, 3), -1)),
    "int16 inputs": lambda: int16.matmul(normal(2, 65), int16.round_matrix(normal(64, 8))),
    "int16 tokens": lambda: int16.transposed_matmul(normal(65, 2), normal(64, 8)),
    "training mask": lambda: attention.attend_in_training(Q, Q, Q, MASK),
    "scale": lambda: rows.normalize(Q, normal(7), None, 0.1, True),
    "angles": lambda: rows.rotate(Q, normal(1, 2, 4), normal(1, 2, 4)),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_shapes_are_errors(name):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="do not fit"):
        jax.block_until_ready(jax.jit(WRONG[name])())


def test_threads_can_call_at_once():
    matrix, inputs = projection.pack(normal(200, 64), "float32", True), normal(200, 20, 64)
    project = jax.jit(lambda x: panels.project(x, [matrix], [None])[0])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: np.asarray(project(x)), inputs))
    np.testing.assert_allclose(found, inputs @ normal(200, 64).T, atol=1e-4)
