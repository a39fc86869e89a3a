import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdiff.networks.layers import Runtime
from jaxdiff.ops import projection, vocabulary_head
from jaxdiff.ops.cpu import panels

RNG = np.random.default_rng(0)
# Outputs of very different sizes, and a width that fills no group.
WEIGHTS = np.float32(RNG.normal(size=(45, 70)) * np.geomspace(1e-3, 1e3, 45)[:, None])
IN_BOTH_FORMS = pytest.mark.parametrize("in_panels", [False, True])


def test_int8_is_within_half_a_step_of_each_groups_own_scale():
    weights = WEIGHTS * np.repeat([1, 1e-4, 0], 32)[:70].astype(np.float32)
    error = abs(projection.dequantize(projection.quantize(weights)) - weights)
    for group in (slice(32), slice(32, 64), slice(64, 70)):
        assert (error[:, group].max(axis=1) <= abs(weights[:, group]).max(axis=1) / 251).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_weights_are_packed_in_the_narrowest_type_that_changes_none(dtype):
    weights = jnp.asarray(WEIGHTS.astype(jnp.dtype(dtype)).astype(np.float32))
    assert panels.narrowest_type(weights) == dtype
    assert panels.narrowest_type(weights.at[3, 4].set(1 + 2**-20)) == "float32"
    ids = jnp.array([[44, 0], [31, 32]])
    packed = projection.pack(weights.T, dtype, True, transpose=True)
    np.testing.assert_array_equal(projection.rows(packed, ids), weights[ids])
    assert projection.rows(packed, ids[:, :0]).shape == (2, 0, 70)


@IN_BOTH_FORMS
def test_an_int8_head_survives_huge_states_in_a_nearly_constant_column(in_panels):
    table = np.float32(0.1 * RNG.normal(size=(300, 64)))
    table[:, 5] = -0.25 + 0.002 * RNG.normal(size=300)
    hidden = np.float32(0.4 * RNG.normal(size=(1, 9, 64)))
    hidden[..., 5] = 130
    head = Runtime().head(projection.quantize_table(table, in_panels), jnp.zeros(300))
    logits = jax.jit(vocabulary_head.logits)(hidden, head)
    np.testing.assert_allclose(logits, hidden @ table.T, atol=0.02)
    ids = jnp.arange(9)[None]
    own = vocabulary_head.logits_at(hidden, head, ids)[0]
    np.testing.assert_allclose(own, np.diagonal(logits[0]), atol=1e-3)


@IN_BOTH_FORMS
def test_a_packed_head_takes_many_positions_in_parts(in_panels, monkeypatch):
    monkeypatch.setattr(vocabulary_head, "CHUNK", 8)
    monkeypatch.setattr(vocabulary_head, "SMALL_LOGITS", 4 * 45)
    table, hidden = np.float32(RNG.normal(size=(45, 70))), np.float32(RNG.normal(size=(3, 7, 70)))
    head = Runtime().head(projection.pack(table, "float32", in_panels), jnp.zeros(45))
    np.testing.assert_array_equal(head.table, table)
    logits = hidden @ table.T
    np.testing.assert_array_equal(vocabulary_head.argmax(hidden, head), logits.argmax(axis=2))
    normalizer = vocabulary_head.log_normalizer(hidden, head)
    np.testing.assert_allclose(normalizer, np.logaddexp.reduce(logits, axis=2), rtol=1e-5)
