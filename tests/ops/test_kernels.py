"""The GPU kernels without a GPU: run in Pallas's interpreter, and lowered for an H100."""

import re

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import (
    METHOD_NAMES,
    keys_for,
    random_stub,
    rows_of,
    sample,
    tiny_settings,
    tokens_of,
    write_pairs,
)
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jaxdiff import UserError, networks
from jaxdiff.config.files import load_file
from jaxdiff.configs import NAMES
from jaxdiff.distributed import sharding
from jaxdiff.methods import METHODS
from jaxdiff.ops import head_kernels, kernel_choice, parity, vocabulary_head
from jaxdiff.ops.attention import KeysValues, attend
from jaxdiff.training.loop import prepare
from jaxdiff.training.step import TrainStep
from jaxdiff.types import Batch, Head, Prefix, Task, Vocabulary

WITH_TRITON = jax.__version_info__ < (0, 12, 2)


def h100_mesh():
    device = AbstractDevice(device_kind="NVIDIA H100 80GB HBM3", num_cores=None, platform="gpu")
    return AbstractMesh((1, 1), sharding.ROWS, (AxisType.Auto,) * 2, abstract_device=device)


def lowered_for_h100(function, *arguments):
    with jax.sharding.use_abstract_mesh(h100_mesh()):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("size", "positions", "width", "programs"),
    [(11, 7, 8, 264), (4200, 50, 80, 4), (300, 5, 64, 264)],
)
def test_the_head_kernels_match_pytorch(size, positions, width, programs, monkeypatch):
    monkeypatch.setattr(head_kernels, "_PROGRAMS", programs)
    rng = np.random.default_rng(size)
    arrays = [
        rng.normal(size=shape).astype(np.float32)
        for shape in ((3, positions, width), (size, width), size)
    ]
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
def test_the_head_kernels_lower_for_cuda_at_barts_size():
    def run(hidden, table, bias):
        head = Head(table, bias, "bfloat16", kernel=True)
        loss = jax.value_and_grad(lambda *x: vocabulary_head.log_normalizer(*x).sum(), (0, 1))
        return loss(hidden, head), vocabulary_head.argmax(hidden, head)

    shapes = [
        jax.ShapeDtypeStruct(shape, jnp.float32)
        for shape in ((16, 47, 768), (50266, 768), (50266,))
    ]
    assert lowered_for_h100(run, *shapes).count("custom_call @__gpu$xla.gpu.triton") == 3


@pytest.fixture
def xla_for_cudnn(monkeypatch):
    """XLA's version of the same call stands in for cuDNN's."""
    fused, lengths = jax.nn.dot_product_attention, []

    def stand_in(*arrays, implementation, **options):
        assert implementation == "cudnn"
        lengths.append([x.shape[1] for x in arrays])
        if "mask" in options:
            assert options["mask"].shape == (
                len(arrays[0]),
                1,
                arrays[0].shape[1],
                arrays[1].shape[1],
            )
        return fused(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return lengths


@pytest.fixture(autouse=True)
def no_remembered_choice():
    yield
    for remembering in (kernel_choice.choose, kernel_choice._fault):
        remembering.cache_clear()
    parity._call.clear_cache()


@pytest.mark.parametrize(
    ("visible", "queries", "keys"),
    [
        (Prefix(np.array([9, 4, 1])), 5, 9),
        (Prefix(np.array([7, 3, 1]), causal=True), 7, 7),
        (Prefix(np.zeros(3, int)), 4, 0),
        (np.random.default_rng(0).random((3, 1, 9)) < 0.7, 5, 9),
        (np.tri(5, 9, 4, dtype=bool)[None], 5, 9),
    ],
)
def test_what_cudnn_is_asked_for_equals_plain_attention(visible, queries, keys, xla_for_cudnn):
    rng = np.random.default_rng(0)
    query, *context = (
        jnp.asarray(rng.normal(size=(3, 2, length, 8))) for length in (queries, keys, keys)
    )
    kernels = "plain", "cudnn", "cudnn_training"
    plain, *fused = jax.jit(
        lambda: [attend(query, KeysValues(*context), visible, kernel=on) for on in kernels]
    )()
    np.testing.assert_allclose(fused, [plain, plain], atol=1e-5)
    # Only a gradient needs even lengths.
    as_given, even = [queries, keys, keys], [queries + queries % 2, keys + 1, keys + 1]
    assert xla_for_cudnn == ([as_given, even] if keys else [])


@pytest.mark.parametrize("kernel", ["plain", "cudnn"])
def test_grouped_keys_and_values_match_pytorch(kernel, xla_for_cudnn):
    rng = np.random.default_rng(0)
    shapes = (2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    mask = (rng.random((2, 5, 7)) < 0.6) | (np.arange(7) == 0)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.tensor, arrays), torch.tensor(mask)[:, None], enable_gqa=True
    )
    ours = jax.jit(
        lambda queries, *context: attend(queries, KeysValues(*context), mask, kernel=kernel)
    )
    np.testing.assert_allclose(ours(*arrays), expected.transpose(1, 2).flatten(2), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "source"), [("two_step", "{source}"), ("dilm_m", ""), ("arm", "{source}")]
)
def test_by_default_a_loss_and_its_gradient_lower_for_cuda_with_both_kernels(
    name, source, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        cudnn, "check_cudnn_version", lambda: 91000
    )  # This asks the installed library.
    config = tiny_settings(name, write_pairs(tmp_path / "pairs.jsonl"), data__source=source)
    metadata = prepare(config, tmp_path)[0]
    model_spec = TrainStep.of(
        config, metadata.task, metadata.network_spec, h100_mesh(), check_kernels=False
    ).model_spec
    batch = Batch(
        tokens_of([[3] * 5 if source else []] * 4, 5 if source else 0), tokens_of([[4, 5]] * 4, 6)
    )

    def total(params):
        return model_spec.method.loss(
            model_spec.task, model_spec.network(params), batch, keys_for(4), 0.5
        ).total.sum()

    program = lowered_for_h100(
        jax.value_and_grad(total), networks.param_shapes(metadata.network_spec)
    )
    assert re.search(r"__cudnn\$fmha\w*SoftmaxBackward", program)
    assert ("xla.gpu.triton" in program) == WITH_TRITON


USE = kernel_choice.Use("bfloat16", width=16, heads=2, attention_dropout=0.0, depth=8)


@pytest.mark.skipif(not WITH_TRITON, reason=head_kernels.NEEDS_TRITON)
def test_auto_takes_the_kernels_that_apply_and_match(xla_for_cudnn, warnings):
    def choose(**changes):
        return kernel_choice.choose("auto", USE._replace(**changes), on_gpu=True, check=True)

    assert choose() == ("attention", "head")
    assert (choose(attention_dropout=0.1), choose(heads=4, depth=4), choose(dtype="float32")) == (
        ("head",),
        ("head",),
        (),
    )
    assert kernel_choice.choose("auto", USE, on_gpu=False, check=True) == ()
    assert not warnings


@pytest.mark.skipif(not WITH_TRITON, reason=head_kernels.NEEDS_TRITON)
@pytest.mark.parametrize("factor", [1.2, np.nan])
def test_a_wrong_kernel_and_one_that_fails_are_dropped_unless_named(factor, monkeypatch, warnings):
    right = (
        head_kernels.scaled_softmax
    )  # Only the gradient will be wrong, and cuDNN fails by itself here.
    monkeypatch.setattr(head_kernels, "scaled_softmax", lambda *inputs: factor * right(*inputs))
    assert kernel_choice.choose("auto", USE, on_gpu=True, check=True) == ()
    assert re.search("plain attention is used: .* failed on this device", warnings[0])
    assert re.search("plain head is used: .* differs from the plain version", warnings[1])
    for setting in ("head", "attention", "all"):
        with pytest.raises(UserError, match=f"model.kernels={setting} cannot be used"):
            kernel_choice.choose(setting, USE, on_gpu=True, check=True)


def test_without_triton_auto_takes_the_plain_head_and_its_name_raises(monkeypatch):
    monkeypatch.setattr(head_kernels, "HAS_TRITON", False)
    assert kernel_choice.choose("auto", USE, on_gpu=True, check=False) == ("attention",)
    with pytest.raises(UserError, match="Triton backend"):
        kernel_choice.choose("head", USE, on_gpu=True, check=False)


@pytest.mark.skipif(not WITH_TRITON, reason=head_kernels.NEEDS_TRITON)
@pytest.mark.parametrize("name", NAMES)
def test_every_shipped_config_qualifies_for_both_kernels(name):
    for words in ("", "small") if name == "drafter" else (*METHOD_NAMES, "small"):
        model = load_file(f"configs/{name}.py:{words}")[0].model
        width, heads = model.width or 768, model.heads or 12
        use = kernel_choice.Use("bfloat16", width, heads, model.attention_dropout, width // heads)
        assert (model.dtype, kernel_choice.choose(model.kernels, use, True, False)) == (
            "auto",
            ("attention", "head"),
        )


def stops(jaxpr, in_loop=False):
    """The branches and the loops of unknown length that lie within a loop."""
    found = []
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        found += [name] if in_loop and name in ("cond", "while") else []
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            found += stops(inner, in_loop or name in ("scan", "while"))
    return found


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in METHOD_NAMES),
        ("two_step", {"sampler": "confidence", "candidates": 3}),
        ("mdm", {"sampler": "confidence"}),
        ("dilm_s", {"sampler": "jumps"}),
        ("arm", {"beams": 2}),
    ],
)
def test_on_a_gpu_no_sampler_branches_in_its_loop_and_the_text_is_the_same(
    name, options, monkeypatch
):
    method, task = METHODS[name](), Task(Vocabulary(9, 0, 1, 2, mask=3), 40, 12, 6.0)
    net = random_stub(9)

    def run():
        return sample(method, task, net, steps=6, **options)

    with jax.sharding.use_abstract_mesh(h100_mesh()):
        assert stops(jax.make_jaxpr(run)().jaxpr) == []
    if name == "dilm_m":  # The check can fail: on a CPU, samplers do branch.
        assert stops(jax.make_jaxpr(run)().jaxpr)
    skipping = rows_of(run().tokens)
    monkeypatch.setattr(sharding, "on_gpu", lambda: True)
    assert rows_of(run().tokens) == skipping
