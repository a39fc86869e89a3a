"""Whatever is drafted, verified decoding gives the text of plain decoding."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import empty_prompt, keys_for, random_params, rows_of, sample, to_the_end, tokens_of

from jaxdiff import UserError, networks
from jaxdiff.diffusion import mask_groups
from jaxdiff.methods import METHODS, two_step
from jaxdiff.methods.arm import Arm
from jaxdiff.networks.bart import BartSpec
from jaxdiff.networks.gpt2 import Gpt2Spec
from jaxdiff.networks.layers import Runtime
from jaxdiff.networks.rotary import RotarySpec
from jaxdiff.ops import skipping, vocabulary_head
from jaxdiff.sampling import driver, phrases
from jaxdiff.sampling.left_to_right import LeftToRight
from jaxdiff.sampling.proposals import Proposals, Proposer
from jaxdiff.sampling.verified import Verified
from jaxdiff.types import Task, Vocabulary
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold

SIZE, ROOM, ROWS = 12, 14, 24
VOCABULARY = Vocabulary(SIZE, pad=0, bos=1, eos=2, mask=3)
TASK = Task(VOCABULARY, ROOM, ROOM, 5.0)
SPECS = {
    "bart": BartSpec(SIZE, 16, 2, 32, 1, 1, positions=ROOM + 2, causal=True),
    "gpt2": Gpt2Spec(SIZE, 16, 2, layers=1, positions=8 + ROOM + 2),
    "rotary": RotarySpec(
        SIZE,
        16,
        2,
        layers=1,
        causal=True,
        timed=False,
        scalar_head=False,
        source_sees_target=False,
        neighbours=True,
        source_positions=8,
    ),
}
_RNG = np.random.default_rng(0)
SOURCE = tokens_of([_RNG.integers(4, SIZE, _RNG.integers(1, 9)).tolist() for _ in range(ROWS)], 8)
PROMPT = empty_prompt(ROWS, ROOM)._replace(source=SOURCE)
GREEDY, DRAWN = {"greedy": True}, {"temperature": 0.8, "top_k": 6, "top_p": 0.95}


def network(name, markov_head=False):
    """Norms of 1 make the text depend on the source and on what has been written."""
    spec = networks.with_markov_head(SPECS[name], markov_head)
    params = random_params(spec)
    params |= {key: np.ones_like(x) for key, x in params.items() if key.endswith(".scale")}
    return networks.bind(spec, Runtime(), jax.device_put(params))


@dataclasses.dataclass(frozen=True)
class Scripted(Verified):
    """Proposes the tokens of `script`."""

    masks: int = 0
    script: Any = None

    def proposer(self, model):
        class FromScript(Proposer):
            def propose(_, model, ids, length, guesses, record):
                places = length[:, None] + jnp.arange(self.window)
                tokens = jnp.take_along_axis(self.script, places, axis=1)
                return Proposals(tokens, jnp.full_like(length, self.window), jnp.zeros(len(ids)))

        return FromScript(self.window, self.masks, VOCABULARY.mask)


@pytest.mark.parametrize(
    ("name", "options", "window", "masks"),
    [
        ("bart", GREEDY | {"min_length": 6, "no_repeat_ngram_size": 2}, 3, 0),
        ("bart", DRAWN, 5, 2),
        ("gpt2", DRAWN | {"min_length": 5, "max_length": 11, "no_repeat_ngram_size": 3}, 1, 1),
        ("rotary", DRAWN, ROOM, 0),
    ],
)
def test_drafts_that_are_right_wrong_or_random_change_only_the_passes(name, options, window, masks):
    def run(sampler):
        return to_the_end(Arm().sampler(TASK, network(name), PROMPT, sampler), keys_for(ROWS))

    plain = jax.jit(lambda: run(LeftToRight(**options)).output)()
    texts = rows_of(plain.tokens)
    assert len(set(texts)) > ROWS // 3

    @jax.jit
    def with_drafts(script):
        return run(Scripted(**options, window=window, masks=masks, script=script))

    right = tokens_of([[TASK.decoder_start, 1, *text, 2] for text in texts], 2 * ROOM + 4).ids
    wrong = jnp.zeros_like(right).at[:, 1].set(VOCABULARY.bos)
    noise = _RNG.integers(2, SIZE, right.shape)
    random = jnp.where(_RNG.random(right.shape) < 0.6, right, noise).at[:, 1].set(VOCABULARY.bos)
    passes = []
    for script in (right, random, wrong):
        sampled = with_drafts(script)
        assert rows_of(sampled.output.tokens) == texts
        np.testing.assert_array_equal(sampled.output.unfinished, plain.unfinished)
        passes.append(sampled.passes.tolist())
    tokens = (plain.tokens.length + ~plain.unfinished).tolist()
    assert passes[0] == [math.ceil((count + 1) / (window + 1)) for count in tokens]
    assert passes[2] == tokens
    assert sum(passes[0]) < sum(passes[1]) < sum(passes[2])


@pytest.mark.parametrize(
    ("options", "skips"),
    [
        ({"drafts": "none", "window": 0}, True),
        ({"drafts": "lookup", "window": 2}, False),
        ({"drafts": "lookup,phrases", "window": 100}, True),
    ],
)
def test_each_source_of_drafts_gives_the_sampled_text_of_arm(options, skips, monkeypatch):
    net = network("bart")
    expected = rows_of(sample(Arm(), TASK, net, ROWS, prompt=PROMPT).tokens)
    task = Task(VOCABULARY, ROOM, ROOM, 5.0, phrases=phrases.count(([], text) for text in expected))
    monkeypatch.setattr(skipping, "can_skip", lambda: skips)  # as on a CPU, or on a GPU
    found = sample(Arm(), task, net, ROWS, prompt=PROMPT, sampler="verified", **options)
    assert rows_of(found.tokens) == expected


@pytest.mark.parametrize(
    ("method", "opening"),
    [
        (METHODS["two_step"](objective="cross_entropy", shifted=True), [2, 1]),
        (METHODS["mdm"](shifted=True), [1]),
    ],
)
def test_a_diffusion_model_with_its_own_guesses_writes_its_left_to_right_text(method, opening):
    net = network("bart")

    @jax.jit
    def plain():
        assert list(method.opening(TASK)) == opening
        return driver.run(method.sampler(TASK, net, PROMPT, LeftToRight()), keys_for(ROWS))

    options = {"sampler": "verified", "drafts": "own", "greedy": False}
    found = sample(method, TASK, net, ROWS, prompt=PROMPT, **options)
    assert rows_of(found.tokens) == rows_of(plain().tokens)


# The rotary network takes neighbours from the slots beside a token, so its masks have none.
@pytest.mark.parametrize("name", ["bart", "gpt2"])
def test_the_losses_with_drafts_are_those_of_each_prefix_and_its_masks_read_alone(name):
    """The last row has the canvas, in place of the masks."""
    net, masks = network(name, markov_head=True), 2
    rows = [[2, 1, 5, 6, 7, 2], [2, 1, 8, 2], [2, 1, 6, 5, 2]]
    noisy = jnp.tile(jnp.array([1, 3, 7, 3, 2, 3]), (3, 1))
    source = jax.tree.map(lambda x: x[:3], SOURCE)
    method = two_step.TwoStep("cross_entropy", shifted=True, draft_masks=masks)

    @jax.jit
    def together():
        gold = tokens_of([row[1:] for row in rows], 6, pad=2)
        arguments = net.encode(source), gold, noisy, jnp.arange(3) == 2, keys_for(3)
        return two_step.loss_with_drafts(method, TASK, net, *arguments)

    @jax.jit
    def log_probabilities(ids):
        """Without the Markov head, and with it."""
        hidden = net.decode(net.encode(source), token_rows.whole(ids))
        previous = vocabulary_head.rows(net.head(), tokens_of(rows, 8).ids)
        states = hidden, hidden + net.markov(hidden, previous)
        return jnp.stack(
            [jax.nn.log_softmax(vocabulary_head.logits(x, net.head())) for x in states]
        )

    text = tokens_of(rows, 7)
    anchors = mask_groups.random_anchors(fold(keys_for(3), "anchors"), text, 3).tolist()
    assert {0, 1} < set(anchors[1]) and 4 not in anchors[0]
    of_text, of_noise = [[], [], []], [[], [], []]
    for last in range(5):
        read = tokens_of([(row[: last + 1] + [3] * masks) for row in rows], 8).ids
        scores = np.asarray(log_probabilities(read))
        for number, row in enumerate(rows):
            for ahead, label in enumerate(row[last + 1 : last + 2 + masks]):
                loss = -scores[min(ahead, 1), number, last + ahead, label]
                if not ahead or last in anchors[number]:
                    (of_noise if ahead else of_text)[number].append(loss)
    scores = log_probabilities(jnp.pad(noisy, ((0, 0), (1, 1)), constant_values=2))
    of_noise[2] = -scores[0, 2, np.arange(6), np.array([1, 6, 5, 2, 2, 2])]
    expected = [[np.mean(row) for row in each] for each in (of_text, of_noise)]
    np.testing.assert_allclose(together(), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "verified", "drafts": "own"}, "no guesses of its own"),
        ({"sampler": "verified", "drafts": "phrases"}, "no common phrases"),
        ({"sampler": "verified", "drafts": "look-up"}, "lookup"),
        ({"sampler": "verified", "beams": 2}, "only with sampler=beam"),
        ({"sampler": "plain", "window": 3}, "only with sampler=verified"),
    ],
)
def test_what_cannot_be_drafted_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        sample(Arm(), TASK, network("bart"), ROWS, prompt=PROMPT, **options)
