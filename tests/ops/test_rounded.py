"""Products in bfloat16 with sums in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import keys_for, random_params, tiny_settings, tokens_of, write_pairs

from jaxdiff import networks
from jaxdiff.distributed import hardware
from jaxdiff.inference.model_spec import choose_runtime
from jaxdiff.networks.layers import Runtime
from jaxdiff.ops import rounded, vocabulary_head
from jaxdiff.training.initialization import new_network_spec
from jaxdiff.training.loop import prepare
from jaxdiff.types import Batch, Vocabulary


def in_bfloat16(array):
    return torch.tensor(array).bfloat16().double().requires_grad_()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 40])  # which decides the operand that is transposed
def test_the_product_and_its_gradients_are_those_of_the_rounded_operands(rows, transposed):
    rng = np.random.default_rng(rows)
    shapes = (2, rows, 8), (12, 8) if transposed else (8, 12), (2, rows, 12)
    inputs, matrix, cotangent = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    product, backward = jax.vjp(lambda x, w: rounded.matmul(x, w, transposed), inputs, matrix)

    x, w = in_bfloat16(inputs), in_bfloat16(matrix)
    expected = x @ (w.T if transposed else w)
    expected.backward(in_bfloat16(cotangent))
    for ours, theirs in zip(
        (product, *backward(cotangent)), (expected, x.grad, w.grad), strict=True
    ):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


@pytest.mark.parametrize("small_logits", [0, 2**25])
def test_a_networks_gradient_is_close_to_float32s(small_logits, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary_head, "SMALL_LOGITS", small_logits)
    monkeypatch.setattr(vocabulary_head, "CHUNK", 8)
    settings = tiny_settings("arm", write_pairs(tmp_path / "pairs.jsonl"))
    metadata, _ = prepare(settings, tmp_path)
    spec = metadata.network_spec
    batch = Batch(tokens_of([[4, 5, 6], [7, 4]], 3), tokens_of([[5, 6, 7, 4], [6, 5]], 6))

    def gradient(runtime):
        def loss(params):
            net = networks.bind(spec, runtime, params)
            return settings.method.loss(metadata.task, net, batch, keys_for(2), 0.5).total.sum()

        leaves = jax.tree.leaves(jax.jit(jax.grad(loss))(random_params(spec)))
        return jnp.concatenate([leaf.ravel() for leaf in leaves])

    exact = gradient(Runtime())
    error = jnp.linalg.norm(gradient(Runtime(rounded=True)) - exact) / jnp.linalg.norm(exact)
    assert 1e-4 < error < 0.03


@pytest.mark.parametrize(
    ("amx", "width", "dtype", "training", "rounds"),
    [
        (True, 512, "auto", True, True),
        (False, 512, "auto", True, False),
        (True, 64, "auto", True, False),
        (True, 512, "float32", True, False),
        (True, 512, "auto", False, False),
    ],
)
def test_only_the_default_training_of_a_wide_network_rounds(
    amx, width, dtype, training, rounds, monkeypatch, tmp_path
):
    monkeypatch.setattr(hardware, "has_amx", lambda: amx)
    data = write_pairs(tmp_path / "pairs.jsonl")
    settings = tiny_settings("arm", data, model__width=width, model__dtype=dtype)
    spec = new_network_spec(settings, Vocabulary(8, 0, 1, 2))
    assert choose_runtime(settings.model, spec, training=training).rounded == rounds
