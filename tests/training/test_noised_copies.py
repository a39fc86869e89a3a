"""Several draws of the noise for one encoding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import keys_for, random_params, tiny_settings, tokens_of, write_pairs

from jaxdiff import UserError, networks
from jaxdiff.networks.layers import Runtime
from jaxdiff.training import noised_copies
from jaxdiff.training.loop import prepare
from jaxdiff.types import Batch
from jaxdiff.utils.randomness import varied

BATCH = Batch(tokens_of([[4, 5, 6], [7, 4]], 3), tokens_of([[5, 6, 7, 4], [6, 5]], 6))
DRAFTING = {"method__objective": "cross_entropy", "method__shifted": True, "method__draft_masks": 1}


@pytest.mark.parametrize(("name", "changes"), [("two_step", DRAFTING), ("dilm_s", {})])
def test_the_loss_is_the_mean_of_separate_draws_from_one_encoding(name, changes, tmp_path):
    settings = tiny_settings(name, write_pairs(tmp_path / "pairs.jsonl"), **changes)
    metadata, _ = prepare(settings, tmp_path)
    spec, method, task = metadata.network_spec, settings.method, metadata.task
    net = networks.bind(spec, Runtime(), jax.tree.map(jnp.asarray, random_params(spec)))
    encoded = []

    class Counting(noised_copies.SharedEncoding):
        def encode(self, source, dropout=None):
            encoded.append(len(source.ids))
            return net.encode(source, dropout)

    together = jax.jit(
        lambda keys: noised_copies.loss(method, task, Counting(net, 1), BATCH, keys, 0.5, 3).total
    )(keys_for(2))
    alone = jax.jit(lambda keys: method.loss(task, net, BATCH, keys, 0.5).total)
    separate = np.array([alone(varied(keys_for(2), "copy", 3)[i::3]) for i in range(3)])
    assert encoded == [2]
    assert len(np.unique(separate, axis=0)) == 3
    np.testing.assert_allclose(together, separate.mean(axis=0), rtol=1e-4)


@pytest.mark.parametrize(("name", "changes"), [("arm", {}), ("mdm", {"data__source": ""})])
def test_copies_are_refused_where_they_would_do_nothing(name, changes, tmp_path):
    data = write_pairs(tmp_path / "pairs.jsonl")
    with pytest.raises(UserError, match="noised_copies=3 would do nothing"):
        tiny_settings(name, data, train__noised_copies=3, **changes)
