"""Block diffusion on real networks: the cache, the one call of training, and a whole run."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    PAIRS,
    empty_prompt,
    keys_for,
    random_params,
    read_lines,
    rows_of,
    sample,
    tiny_config,
    tokens_of,
    write_pairs,
)

import jaxdiff
from jaxdiff import networks
from jaxdiff.diffusion import blocks
from jaxdiff.methods.mdm import Mdm
from jaxdiff.networks.bart import BartSpec
from jaxdiff.networks.layers import Runtime
from jaxdiff.networks.llama import LlamaSpec
from jaxdiff.networks.t5 import T5Spec
from jaxdiff.sampling.block_reader import BlockReader
from jaxdiff.types import Batch, Task, Vocabulary

TASK = Task(Vocabulary(24, 0, 1, 2, 3), room=9, longest_target=9, mean_target=4.0)
SPECS = {
    "llama": LlamaSpec(24, 16, 4, 2, 4, 24, 2, 32, causal=False),
    "bart": BartSpec(24, 16, 2, 32, 1, 2, 11, causal=False),
    "t5": T5Spec(24, 16, 2, 4, 24, 1, 2, causal=False),
}
SOURCES = tokens_of([[4, 5, 6], [7], [8, 9], [10, 4]] * 4, 3)
CACHELESS = {"model__neighbour_embeddings": False, "model__encode_source_once": True}


def network(name):
    return networks.bind(SPECS[name], Runtime(), jax.device_put(random_params(SPECS[name])))


def without_cache(reader, canvas, block, is_first, active, cache):
    """Reads the whole canvas as training does."""
    _, memory, *_, size, shifted, _, _ = reader
    hidden = blocks.read_all(TASK, reader.net, memory, canvas, canvas, size, shifted)
    places = block + jnp.arange(size)
    return jnp.take_along_axis(hidden, places[..., None], axis=1), cache


@pytest.mark.parametrize(
    ("name", "size", "shifted", "options"),
    [
        ("llama", 4, True, {}),
        ("llama", 3, False, {"sampler": "confidence", "threshold": 0.08}),
        ("bart", 4, True, {"steps": 2}),
        ("t5", 1, True, {}),
    ],
)
def test_the_cache_gives_the_text_of_passes_without_it(name, size, shifted, options, monkeypatch):
    method = Mdm(block_size=size, shifted=shifted)
    prompt = empty_prompt(16, TASK.room)._replace(source=SOURCES)
    cached = rows_of(sample(method, TASK, network(name), 16, prompt=prompt, **options).tokens)
    monkeypatch.setattr(BlockReader, "read", without_cache)
    assert cached == rows_of(
        sample(method, TASK, network(name), 16, prompt=prompt, **options).tokens
    )
    assert len(set(cached)) > 8
    assert max(map(len, cached)) > size


def losses(method, net, width):
    batch = Batch(SOURCES, tokens_of([[5, 6, 7, 8, 9], [], [4], [9, 9, 9]] * 4, width))

    def compute(keys):
        estimate = method.likelihood(TASK, net, batch)(keys, jnp.linspace(0, 0.99, 16))
        return method.loss(TASK, net, batch, keys, 0.0).total, estimate

    return np.array(jax.jit(compute)(keys_for(16)))


@pytest.mark.parametrize("shifted", [False, True])
def test_one_block_is_plain_mdm(shifted):
    plain = Mdm(shifted=shifted)
    expected = losses(plain, network("llama"), TASK.room)
    found = losses(dataclasses.replace(plain, block_size=50), network("llama"), 5)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_padding_changes_neither_the_loss_nor_the_bound():
    narrow, wide = (losses(Mdm(block_size=4), network("bart"), width) for width in (5, 9))
    np.testing.assert_allclose(narrow, wide, rtol=1e-4)


def test_a_run_learns_stops_at_the_end_token_and_exports(tmp_path):
    data = write_pairs(tmp_path / "pairs.jsonl")
    changes = {"method__block_size": 2, "data__max_target_len": 40, "train__steps": 400}
    changes |= {"model__layers": 2, "train__learning_rate": 5e-3}
    config = tiny_config("mdm", data, train__validation_examples=8, **changes, **CACHELESS)
    config.sample.greedy = True
    config.eval.replays = 1
    model = jaxdiff.fit(config, tmp_path / "run")
    assert model.results["exact_match"] > 90
    assert 1 <= model.results["perplexity_bound"] < 1.3
    assert read_lines(tmp_path / "run/validation.jsonl")[-1]["perplexity_bound"] < 1.5
    assert max(row["passes"] for row in read_lines(tmp_path / "run/predictions.jsonl")) <= 8
    model.export(tmp_path / "export")
    sources = [source for source, _ in PAIRS[:8]]
    assert jaxdiff.load(tmp_path / "export").generate(sources) == model.generate(sources)
    with pytest.raises(jaxdiff.UserError, match="lookahead does not apply"):
        model.generate(sources, sampler="confidence", lookahead=2)


def test_a_network_whose_source_sees_the_target_is_refused(tmp_path):
    data = write_pairs(tmp_path / "pairs.jsonl")
    config = tiny_config("mdm", data, method__block_size=2, model__neighbour_embeddings=False)
    with pytest.raises(jaxdiff.UserError, match="encode_source_once"):
        jaxdiff.fit(config, tmp_path / "run")
