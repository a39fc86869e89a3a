"""The sampler's matmuls, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdiff.distributed import sharding
from jaxdiff.ops import projection
from jaxdiff.types import Matrix

_RNG = np.random.default_rng(0)
WEIGHTS = (_RNG.normal(size=(24, 64)) * np.geomspace(0.01, 10, 24)[:, None]).astype(np.float32)
INPUTS = (_RNG.normal(size=(3, 5, 64)) * np.geomspace(0.01, 100, 5)[:, None]).astype(np.float32)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_either_order_of_the_operands_gives_the_product(on_cpu, monkeypatch):
    monkeypatch.setattr(sharding, "on_cpu", lambda: on_cpu)
    found = projection.project(INPUTS, Matrix(jnp.asarray(WEIGHTS)))
    np.testing.assert_allclose(found, INPUTS @ WEIGHTS.T, rtol=1e-3, atol=1e-5)


def test_int8_is_close_for_outputs_and_tokens_of_any_size():
    matrix = Matrix(*projection.quantize(WEIGHTS))
    assert matrix.values.dtype == jnp.int8
    error = projection.project(INPUTS, matrix) - INPUTS @ WEIGHTS.T
    typical = np.linalg.norm(INPUTS, axis=2)[..., None] * np.linalg.norm(WEIGHTS, axis=1) / 8
    assert 0 < np.abs(error / typical).max() < 0.04


def test_in_int8_a_token_does_not_depend_on_the_others():
    matrix = Matrix(*projection.quantize(WEIGHTS))
    project = jax.jit(projection.project)
    np.testing.assert_array_equal(project(INPUTS[:1, :1], matrix), project(INPUTS, matrix)[:1, :1])
    assert not project(np.zeros((1, 64)), matrix).any()


@pytest.mark.parametrize("tokens", [1, 4, 56])
def test_a_cpu_multiplies_int8_without_a_wider_copy_of_the_weights(tokens):
    matrix = Matrix(jnp.zeros((512, 256), jnp.int8), jnp.ones(512))
    program = jax.jit(projection.project).lower(jnp.ones((tokens, 256)), matrix).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * matrix.values.size
