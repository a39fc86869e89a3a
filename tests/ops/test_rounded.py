"""Training's products in 16 bits, against PyTorch and the plain path."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import keys_for, random_params, tiny_settings, tokens_of, write_pairs

from jaxdiff import networks
from jaxdiff.distributed import hardware
from jaxdiff.inference.model_spec import choose_runtime
from jaxdiff.networks import averaging, packing
from jaxdiff.networks.layers import Runtime
from jaxdiff.ops import cpu, rounded, vocabulary_head
from jaxdiff.training.initialization import new_network_spec
from jaxdiff.training.loop import prepare
from jaxdiff.types import Batch, Vocabulary

needs_kernels = pytest.mark.skipif(not cpu.multiplies_int16(), reason="It needs the x86 kernels.")
INT16 = Runtime(rounded="int16", attention="cpu_training")


def in_bfloat16(array):
    return torch.tensor(array).bfloat16().double().requires_grad_()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 40])  # which decides the operand that is transposed
def test_the_product_and_its_gradients_are_those_of_the_rounded_operands(rows, transposed):
    rng = np.random.default_rng(rows)
    shapes = (2, rows, 8), (12, 8) if transposed else (8, 12), (2, rows, 12)
    inputs, matrix, cotangent = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    product, backward = jax.vjp(
        lambda x, w: rounded.matmul(x, w, "bfloat16", transposed), inputs, matrix
    )

    x, w = in_bfloat16(inputs), in_bfloat16(matrix)
    expected = x @ (w.T if transposed else w)
    expected.backward(in_bfloat16(cotangent))
    for ours, theirs in zip(
        (product, *backward(cotangent)), (expected, x.grad, w.grad), strict=True
    ):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("runtime", "rank", "small_logits", "most"),
    [
        (Runtime(rounded="bfloat16"), 0, 0, 0.03),
        (Runtime(rounded="bfloat16"), 0, 2**25, 0.03),
        pytest.param(INT16, 0, 0, 1e-3, marks=needs_kernels),
        pytest.param(INT16, 0, 2**25, 1e-3, marks=needs_kernels),
        pytest.param(INT16, 2, 0, 1e-3, marks=needs_kernels),
    ],
)
def test_a_networks_gradient_is_close_to_float32s(
    runtime, rank, small_logits, most, tmp_path, monkeypatch
):
    monkeypatch.setattr(vocabulary_head, "SMALL_LOGITS", small_logits)
    monkeypatch.setattr(vocabulary_head, "CHUNK", 8)
    settings = tiny_settings("arm", write_pairs(tmp_path / "pairs.jsonl"))
    metadata, _ = prepare(settings, tmp_path)
    spec = dataclasses.replace(metadata.network_spec, lora_rank=rank)
    batch = Batch(tokens_of([[4, 5, 6], [7, 4]], 3), tokens_of([[5, 6, 7, 4], [6, 5]], 6))
    params = jax.device_put(random_params(spec))
    trained = averaging.trainable(spec, False, params)

    def gradient(runtime):
        frozen = packing.freeze(spec, runtime, params, trained)
        assert bool(frozen) == bool(rank and runtime.rounded)

        def loss(trained):
            net = networks.bind(spec, runtime, packing.with_frozen(spec, params | trained, frozen))
            return settings.method.loss(metadata.task, net, batch, keys_for(2), 0.5).total.sum()

        leaves = jax.tree.leaves(jax.jit(jax.grad(loss))(trained))
        return jnp.concatenate([leaf.ravel() for leaf in leaves])

    exact = gradient(Runtime())
    error = jnp.linalg.norm(gradient(runtime) - exact) / jnp.linalg.norm(exact)
    assert 1e-6 < error < most


@needs_kernels
@pytest.mark.parametrize(
    ("amx", "changes", "training", "dtype", "fuses_attention"),
    [
        (True, {}, True, "bfloat16", True),
        (False, {}, True, "int16", True),
        (False, {"model__width": 64}, True, "", False),
        (False, {"model__dtype": "float32"}, True, "", True),
        (False, {"model__kernels": "none"}, True, "", False),
        (False, {"model__attention_dropout": 0.1}, True, "int16", False),
        (True, {}, False, "", False),
    ],
)
def test_only_the_default_training_of_a_wide_network_rounds(
    amx, changes, training, dtype, fuses_attention, monkeypatch, tmp_path
):
    monkeypatch.setattr(hardware, "has_amx", lambda: amx)
    wide = {"model__width": 512, "model__dtype": "auto", "model__attention_dropout": 0.0}
    settings = tiny_settings("arm", write_pairs(tmp_path / "pairs.jsonl"), **wide | changes)
    spec = new_network_spec(settings, Vocabulary(8, 0, 1, 2))
    runtime = choose_runtime(settings.model, spec, training=training)
    assert (runtime.rounded, runtime.attention == "cpu_training") == (dtype, fuses_attention)
