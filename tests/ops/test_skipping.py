"""Work that is skipped must leave the result as it is."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Stub, batch_of, empty_prompt, keys_for, random_stub, rows_of, sample, tokens_of

from jaxdiff import networks
from jaxdiff.data.encoding import padded_width
from jaxdiff.diffusion import gaps
from jaxdiff.distributed import sharding
from jaxdiff.methods import METHODS, mdm, two_step
from jaxdiff.networks.bart import BartSpec
from jaxdiff.networks.layers import Runtime
from jaxdiff.ops import skipping, tuned, vocabulary_head
from jaxdiff.ops.skipping import decode_rows
from jaxdiff.training.microbatches import LengthBucketer, Rows, choose_widths
from jaxdiff.types import Task, Vocabulary
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, uniform

TASK = Task(Vocabulary(9, 0, 1, 2, mask=3), 12, 12, 6.0)


@pytest.mark.parametrize("causal", [True, False])
def test_the_sampler_gives_the_tokens_of_the_papers_procedure(causal, monkeypatch):
    """That pads the source to the limit, encodes it at every step, and takes the argmax of all
    logits everywhere.
    """
    monkeypatch.setattr(skipping, "_LARGE_VOCABULARY", 0)
    monkeypatch.setattr(tuned, "busy_positions", lambda: 64)
    spec, rng = BartSpec(40, 16, 2, 32, 1, 2, 64, causal), np.random.default_rng(0)
    params = {
        name: rng.normal(size=x.shape).astype(np.float32)
        for name, x in networks.param_shapes(spec).items()
    }
    net = networks.bind(
        spec,
        Runtime(),
        {name: jnp.asarray(x / 3 + name.endswith("scale")) for name, x in params.items()},
    )
    sources = [rng.integers(4, 39, size=length).tolist() for length in (3, 9, 14, 6)]

    @jax.jit
    def logits(ids):
        return vocabulary_head.logits(
            net.decode(net.encode(tokens_of(sources, 64)), token_rows.whole(ids)), net.head()
        )

    guess = np.full((4, 14), 3)
    for index in range(5):
        keep = np.prod(1 - 0.005 * np.arange(1001 - 200 * index) / 1000)
        kept = np.array(uniform(fold(keys_for(4), max(index - 1, 0)), 14) < keep) & (guess != 39)
        guess = np.where(np.arange(40) == 3, -np.inf, logits(np.where(kept, guess, 3))).argmax(-1)
    expected = [
        tuple(token for token, _ in itertools.groupby(row) if 3 < token < 39)
        for row in guess.tolist()
    ]
    assert len(set(expected)) == 4

    prompt = empty_prompt(4, 12)._replace(source=tokens_of(sources, padded_width(14, 64)))
    task = Task(Vocabulary(40, 0, 1, 2, mask=3, blank=39), 12, 12, 6.0)
    assert rows_of(sample(two_step.TwoStep(), task, net, prompt=prompt, steps=5).tokens) == expected


@pytest.mark.parametrize(
    ("wanted", "passes"), [([], 0), ([1, 6], 1), ([0, 2, 3, 6], 2), (range(7), 3)]
)
def test_only_the_wanted_rows_are_decoded(wanted, passes, monkeypatch):
    monkeypatch.setattr(tuned, "busy_positions", lambda: 15)
    calls, function, chosen = [], random_stub(9).function, np.isin(np.arange(7), wanted)
    tokens = tokens_of(np.random.default_rng(0).integers(9, size=(7, 5)).tolist(), 5)
    net = Stub(
        lambda tokens, _: jax.debug.callback(calls.append, tokens.length) or function(tokens, None),
        9,
    )
    hidden = jax.jit(lambda chosen: decode_rows(chosen, net, tokens.length, tokens))(chosen)
    np.testing.assert_allclose(hidden[chosen], function(tokens, None)[chosen], atol=1e-6)
    assert list(map(len, calls)) == [3] * passes


@pytest.mark.parametrize(("name", "module"), [("mdm", mdm), ("ilm", gaps), ("two_step", two_step)])
def test_skipping_rows_changes_no_token_and_no_loss(name, module, monkeypatch):
    """mdm skips the rows that reveal nothing, ilm those that have stopped, and two_step's first
    pass the gold ones.
    """
    monkeypatch.setattr(tuned, "busy_positions", lambda: 30)
    net = Stub(
        lambda *x: random_stub(9).function(*x).at[..., -1].add(2.5 - x[0].length[:, None] / 2), 9
    )
    batch = batch_of([[4, 5, 6, 7] * (row % 4) for row in range(16)], 12)

    def result():
        if name == "two_step":
            loss = METHODS[name]("cross_entropy").loss
            return jax.jit(lambda: loss(TASK, net, batch, keys_for(16), 0.5).total)().tolist()
        return rows_of(sample(METHODS[name](), TASK, net, rows=16, steps=12).tokens)

    skipped = result()
    monkeypatch.setattr(
        module, "decode_rows", lambda _, net, *inputs, **options: net.decode(*inputs, **options)
    )
    assert len(set(skipped)) > 4
    assert skipped == (pytest.approx(result()) if name == "two_step" else result())


def test_the_widths_fit_what_remains_of_the_rows():
    bucketer = LengthBucketer(
        METHODS["dilm_m"](), Task(TASK.vocabulary, 64, 64, 64.0), sharding.make_mesh(), 64
    )
    longest = jax.jit(bucketer.longest)(batch_of([[4] * 64] * 1024, 64), keys_for(1024))
    # What remains of 64 tokens is uniform from 0 to 64.
    np.testing.assert_allclose(longest, np.arange(1, 17) * 4, atol=3)
    assert choose_widths(np.arange(1, 65), 64, 4) == (16, 32, 48)
    assert choose_widths(np.full(64, 60), 64, 4) == ()


def test_generation_compiles_for_few_widths():
    widths = {length: padded_width(length, 1024) for length in range(1, 1025)}
    assert len(set(widths.values())) == 12
    assert all(length <= width <= max(32, 1.5 * length) for length, width in widths.items())


@pytest.mark.parametrize(("length", "width"), [(3, 8), (8, 8), (9, 16), (17, 30)])
def test_a_lone_microbatch_is_computed_at_its_own_width_only(length, width):
    task = Task(Vocabulary(9, 0, 1, 2, mask=3), 30, 30, 15)
    bucketer = LengthBucketer(METHODS["arm"](), task, sharding.make_mesh(), 2, (8, 16))

    def compute(weights, task, rows):
        ids = rows.batch.target.ids
        return {"width": ids.shape[1], "product": jnp.tanh(ids @ weights[: ids.shape[1]]).sum()}

    rows = Rows(batch_of([[4], [5] * length], 30), keys_for(2), jnp.ones(2, bool))
    arguments = jnp.ones((30, 64)), rows
    compiled = jax.jit(functools.partial(bucketer.total, compute)).lower(*arguments).compile()
    assert compiled(*arguments)["width"] == width
    always_run = compiled.as_text().partition("\nENTRY")[2]
    assert "conditional(" in always_run
    assert "[2,64]" not in always_run
