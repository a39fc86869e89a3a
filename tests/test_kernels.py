"""The GPU kernels without a GPU: run in Pallas's interpreter, and lowered for an H100."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import keys_for, tiny_config, tokens_of, write_pairs
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jaxdiff import UserError, networks, sharding
from jaxdiff.blueprint import Blueprint
from jaxdiff.ops import head_kernels, vocabulary_head
from jaxdiff.ops.attention import KeysValues, Prefix, attend
from jaxdiff.train import prepare
from jaxdiff.types import Batch, Head

WITH_TRITON = jax.__version_info__ < (0, 12, 2)


def lowered_for_h100(function, *arguments, devices=1):
    fields = {"device_kind": "NVIDIA H100 80GB HBM3", "num_cores": None, "platform": "gpu"}
    device = AbstractDevice(**{name: value for name, value in fields.items() if name in AbstractDevice.__annotations__})
    mesh = AbstractMesh((devices, 1), sharding.ROWS, (AxisType.Auto,) * 2, abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("size", "positions", "width", "programs"), [(11, 7, 8, 264), (4200, 50, 80, 4), (300, 5, 64, 264)]
)
def test_the_head_kernels_match_pytorch(size, positions, width, programs, monkeypatch):
    monkeypatch.setattr(head_kernels, "_PROGRAMS", programs)
    rng = np.random.default_rng(size)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in ((3, positions, width), (size, width), size)]
    arrays[1][-1] = arrays[1][0] = 3 * arrays[1][0]  # A tie goes to the first token.
    arrays[2][-1], arrays[2][1 : size // 2] = arrays[2][0], -np.inf
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    logits = leaves[0] @ leaves[1].T + leaves[2]
    (logits.logsumexp(-1) * torch.arange(positions).cos()).sum().backward()

    @jax.jit
    def run(hidden, head):
        normalizer, backward = jax.vjp(vocabulary_head.log_normalizer, hidden, head)
        return (
            normalizer,
            vocabulary_head.argmax(hidden, head),
            backward(jnp.cos(jnp.arange(positions)) + 0 * normalizer),
        )

    normalizer, best, gradients = run(arrays[0], Head(*arrays[1:], kernel=True))
    np.testing.assert_allclose(normalizer, logits.logsumexp(-1).detach(), rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(best, logits[..., :-1].argmax(-1))
    assert (best == 0).any()
    for ours, leaf in zip(jax.tree.leaves(gradients), leaves, strict=True):
        np.testing.assert_allclose(ours, leaf.grad, atol=3e-4)


@pytest.mark.skipif(not WITH_TRITON, reason=head_kernels.NEEDS_TRITON)
@pytest.mark.parametrize("devices", [1, 4])
def test_the_head_kernels_lower_for_cuda_at_barts_size(devices, monkeypatch):
    monkeypatch.setattr(sharding, "on_gpu", lambda: True)

    def run(hidden, table, bias):
        head = Head(table, bias, "bfloat16", kernel=True)
        loss = jax.value_and_grad(lambda *x: vocabulary_head.log_normalizer(*x).sum(), (0, 1))
        return loss(hidden, head), vocabulary_head.argmax(hidden, head)

    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((16, 47, 768), (50266, 768), (50266,))]
    assert lowered_for_h100(run, *shapes, devices=devices).count("custom_call @__gpu$xla.gpu.triton") == 3


@pytest.mark.parametrize(("causal", "queries", "keys"), [(False, 5, 9), (True, 7, 7), (False, 4, 0)])
def test_what_cudnn_is_asked_for_equals_plain_attention(causal, queries, keys, monkeypatch):
    """XLA's version of the same call stands in for cuDNN's."""
    fused = jax.nn.dot_product_attention

    def stand_in(*arrays, implementation, **options):
        assert implementation == "cudnn"
        assert not any(x.shape[1] % 2 for x in arrays)
        return fused(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    rng, visible = np.random.default_rng(0), Prefix(jnp.array([keys, keys // 2, min(keys, 1)]), causal)
    query, *context = (jnp.asarray(rng.normal(size=(3, 2, length, 8))) for length in (queries, keys, keys))
    both = jax.jit(lambda: [attend(query, KeysValues(*context), visible, cudnn=on) for on in (True, False)])
    np.testing.assert_allclose(*both(), atol=1e-5)


@pytest.mark.parametrize(("name", "source"), [("two_step", "{source}"), ("dilm_m", "")])
def test_a_loss_and_its_gradient_lower_for_cuda_with_all_kernels(name, source, tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "on_gpu", lambda: True)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)  # These two ask the installed library.
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda version: version == "9.0")
    changes = {"model__kernels": "all", "model__dtype": "bfloat16", "data__source": source}
    config = tiny_config(name, write_pairs(tmp_path / "pairs.jsonl"), **changes)
    description = prepare(config, tmp_path)[0]
    blueprint = Blueprint.of(config, description.task, description.spec)
    batch = Batch(tokens_of([[3] * 5 if source else []] * 4, 5 if source else 0), tokens_of([[4, 5]] * 4, 6))

    def total(params):
        return blueprint.method.loss(blueprint.task, blueprint.network(params), batch, keys_for(4), 0.5).total.sum()

    program = lowered_for_h100(jax.value_and_grad(total), networks.param_shapes(description.spec))
    assert all(call in program for call in ("__cudnn$fmhaSoftmax", "fmhaSoftmaxBackward"))
    assert ("xla.gpu.triton" in program) == WITH_TRITON


def test_without_triton_a_run_takes_the_plain_head_and_a_direct_call_says_why_it_cannot(
    tmp_path, monkeypatch, warnings
):
    monkeypatch.setattr(sharding, "on_gpu", lambda: True)
    monkeypatch.setattr(head_kernels, "HAS_TRITON", False)
    config = tiny_config("arm", write_pairs(tmp_path / "pairs.jsonl"), model__kernels="head")
    description = prepare(config, tmp_path)[0]
    assert not Blueprint.of(config, description.task, description.spec).runtime.head_kernel
    assert "The plain head is used" in warnings[-1]
    with pytest.raises(UserError, match="Triton backend"):
        head_kernels.argmax(jnp.ones((1, 1, 8)), Head(jnp.ones((4, 8)), jnp.ones(4), kernel=True))
