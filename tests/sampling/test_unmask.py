"""`sampler=unmask`, against plain loops that state each rule."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import empty_prompt, keys_for, random_params, rows_of, sample, tokens_of
from published_models import FOLDER, opened

import jaxdiff
from jaxdiff import networks
from jaxdiff.inference import generation
from jaxdiff.inference.requests import Request
from jaxdiff.methods.mdm import Mdm
from jaxdiff.networks.layers import Runtime
from jaxdiff.networks.llama import LlamaSpec
from jaxdiff.sampling import reveal
from jaxdiff.types import Task, Vocabulary

PROMPTS = [[5, 9, 200, 31, 7, 77, 120, 64, 18, 250, 3], [40, 41], [99, 12, 180, 33, 8, 21], []]


def in_batches(model, prompts, batch_size, **options):
    config = model.loaded.configure(1, batch_size, options)
    requests = [Request(ids, config.sampler, 1, number) for number, ids in enumerate(prompts)]
    return list(generation.answers(model.loaded, requests, config))


def until_the_end(model, ids):
    ends = model.loaded.metadata.task.ends
    return ids[: next((place for place, token in enumerate(ids) if token in ends), len(ids))]


def plain_loop(model, logits_of, prompt, new, size, first_block, choose):
    """Fills each block with `choose(probabilities, masks)`. Returns the ids and the passes."""
    mask = model.tokenizer.vocabulary.mask
    ids, passes = np.array(prompt + [mask] * new), 0
    for begin in range(first_block, len(ids), size):
        is_first = True
        while len(masks := begin + np.flatnonzero(ids[begin : begin + size] == mask)):
            if mask not in until_the_end(model, ids[len(prompt) :].tolist()):
                break
            probabilities = scipy.special.softmax(logits_of(ids, begin, is_first)[masks], axis=1)
            allowed = np.where(np.arange(probabilities.shape[1]) == mask, 0, probabilities)
            chosen = choose(probabilities, allowed.max(axis=1))
            ids[masks[chosen]] = allowed.argmax(axis=1)[chosen]
            is_first, passes = False, passes + 1
    return until_the_end(model, ids[len(prompt) :].tolist()), passes


def above(threshold):
    return lambda _, confidence: (confidence > threshold) | (confidence == confidence.max())


class PlainLlama:
    """The network in NumPy, which recomputes some places and keeps the others' keys and values."""

    def __init__(self, model):
        self.spec = model.loaded.metadata.network_spec
        self.weights = {name: np.array(x, float) for name, x in model.params.items()}
        self.kept = {}

    def __call__(self, ids, places):
        spec, weights = self.spec, self.weights
        x = weights["embed_tokens.embedding"][ids[places]]
        frequencies = dict(spec.rope)["rope_theta"] ** -np.arange(0, 1, 2 / spec.head_dim)
        turns = np.exp(1j * places[:, None, None] * frequencies)

        def norm(x, name):
            return x / np.sqrt((x**2).mean(1, keepdims=True) + spec.epsilon) * weights[name]

        def apply(x, name):
            return x @ weights[f"{name}.kernel"] + weights.get(f"{name}.bias", 0)

        def rotated(x):
            z = (x[..., : spec.head_dim // 2] + 1j * x[..., spec.head_dim // 2 :]) * turns
            return np.concatenate([z.real, z.imag], axis=2)

        for layer in (f"layers.{number}" for number in range(spec.layers)):
            h = norm(x, f"{layer}.input_layernorm.scale")
            q, k, v = (
                apply(h, f"{layer}.self_attn.{part}_proj").reshape(len(x), -1, spec.head_dim)
                for part in "qkv"
            )
            kept = self.kept.setdefault(layer, np.zeros((2, len(ids), *k.shape[1:])))
            kept[:, places] = rotated(k), v
            k, v = np.repeat(kept, spec.heads // spec.key_value_heads, axis=2)
            scores = np.einsum("qhd,khd->qhk", rotated(q), k) / math.sqrt(spec.head_dim)
            mixed = np.einsum("qhk,khd->qhd", scipy.special.softmax(scores, axis=2), v)
            x = x + apply(mixed.reshape(len(x), -1), f"{layer}.self_attn.o_proj")
            h = norm(x, f"{layer}.post_attention_layernorm.scale")
            gate, up = (apply(h, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
            x = x + apply(gate * scipy.special.expit(gate) * up, f"{layer}.mlp.down_proj")
        logits = np.zeros((len(ids), spec.vocabulary))
        logits[places] = norm(x, "norm.scale") @ weights["lm_head.embedding"].T
        return logits


@pytest.mark.parametrize(("family", "cache"), [("llada", "prefix"), ("dream", "dual")])
def test_an_approximate_cache_follows_its_rule_in_a_batch_whose_rows_come_and_go(family, cache):
    model = opened(family)
    shift = family == "dream"
    options = {"max_new_tokens": 14, "block_size": 6, "order": "confidence", "threshold": 0.15}
    answers = in_batches(model, PROMPTS[:3], 2, cache=cache, schedule="even", **options)
    differs = False
    for prompt, answer in zip(PROMPTS, answers, strict=False):
        for is_cached in (True, False):
            net = PlainLlama(model)

            def logits_of(ids, begin, is_first, net=net, is_cached=is_cached):
                stop = begin + 6 if cache == "dual" else None
                places = slice(None) if is_first or not is_cached else slice(begin - shift, stop)
                return np.roll(net(ids, np.arange(len(ids))[places]), shift, axis=0)

            found = plain_loop(model, logits_of, prompt, 14, 6, len(prompt), above(0.15))
            assert (answer.ids, answer.passes) == found or not is_cached
            differs |= answer.ids != found[0]
    assert differs, "The cache must matter to these texts."


@pytest.mark.parametrize("family", ["sdar", "bd3lm"])
def test_an_exact_cache_changes_no_text_in_a_padded_batch(family):
    model = opened(family)
    options = {"order": "confidence", "threshold": 0.15, "greedy": True, "max_new_tokens": 9}
    for prompt, answer in zip(PROMPTS, in_batches(model, PROMPTS, 2, **options), strict=True):
        whole_blocks = 9 + -(len(prompt) + 9) % 4

        def logits_of(ids, *_):
            logits = model.logits(ids).copy()
            logits[:, list(model.loaded.metadata.task.stock.unlearned)] = -np.inf
            return logits

        first = len(prompt) // 4 * 4
        ids, _ = plain_loop(model, logits_of, prompt, whole_blocks, 4, first, above(0.15))
        assert answer.ids == ids[:9]


def test_an_entropy_bound_reveals_the_most_that_it_allows():
    def choose(probabilities, _):
        entropies = scipy.stats.entropy(probabilities, axis=1)
        order = entropies.argsort()
        fits = [n for n in range(1, len(order) + 1) if entropies[order[: n - 1]].sum() <= 9]
        return order[: max(fits)]

    model = opened("llada")
    answers = in_batches(model, PROMPTS[:3], 4, max_new_tokens=12, order="entropy", entropy_bound=9)
    for prompt, answer in zip(PROMPTS, answers, strict=False):
        found = plain_loop(
            model, lambda ids, *_: model.logits(ids), prompt, 12, 12, len(prompt), choose
        )
        assert (answer.ids, answer.passes) == found
        assert 1 < answer.passes < 12


def test_a_drawn_text_is_the_same_alone_and_in_a_padded_batch():
    alone, together = (in_batches(opened("mdlm"), PROMPTS, size, steps=6) for size in (1, 4))
    assert [answer.ids for answer in alone] == [answer.ids for answer in together]
    assert len({len(answer.ids) for answer in alone}) > 1


def test_a_row_stops_at_an_end_of_turn_once_all_before_it_is_filled():
    model = jaxdiff.load(FOLDER / "llada")
    options = {"max_new_tokens": 12, "order": "entropy", "entropy_bound": 9}
    [whole] = in_batches(model, PROMPTS[:1], 1, **options)
    swapped = jnp.array([whole.ids[1], model.tokenizer.id_of("<|eot_id|>")])
    tables = {name: x for name, x in model.params.items() if name.endswith(".embedding")}
    weights = model.params | {
        name: x.at[swapped].set(x[swapped[::-1]]) for name, x in tables.items()
    }
    ending = jaxdiff.Model(type(model.loaded).of(model.loaded.metadata, weights))
    [ended] = in_batches(ending, PROMPTS[:1], 1, **options)
    assert ended.ids == whole.ids[: whole.ids.index(whole.ids[1])]
    assert (ended.finish_reason, whole.finish_reason) == ("end", "length")
    assert ended.passes <= whole.passes


def test_the_schedules_skip_only_steps_that_would_reveal_nothing():
    for masks, steps in [(16, 16), (5, 40), (20, 6), (1, 3), (7, 512)]:
        times = np.linspace(1, 1e-3, steps + 1)
        rules = {
            "rounded": lambda n, i, steps=steps: round(n / (steps - i)),
            "linear": lambda n, i, t=times: (
                int(n * (1 - t[i + 1] / t[i])) if t[i + 2 :].size else n
            ),
        }
        for name, rule in rules.items():
            counts = []
            for step in range(steps):
                counts.append(rule(masks - sum(counts), step))
            left, found = np.array([steps]), []
            while sum(found) < masks:
                given = [np.array([masks - sum(found)]), *[steps] * (name == "linear"), left]
                count, left = getattr(reveal, name)(*given)
                found.append(int(count[0]))
            assert found == [count for count in counts if count]


def test_a_random_step_reveals_a_binomial_number_given_that_it_reveals_any():
    share = reveal.binomial(keys_for(20_000), jnp.ones((20_000, 5), bool), jnp.full(20_000, 3))
    at_once = np.bincount(share.masks[share.steps_left == 2], minlength=6)
    at_once[0] = 20_000 - at_once.sum()
    expected = 20_000 * scipy.stats.binom.pmf(range(6), 5, 1 / 3)
    assert scipy.stats.chisquare(at_once, expected).pvalue > 1e-3


def test_it_serves_our_own_mdm():
    """One block under a dual cache is all first pass, if that pass reveals everything."""
    task = Task(Vocabulary(24, 0, 1, 2, 3), room=7, longest_target=7, mean_target=4.0)
    spec = LlamaSpec(24, 16, 4, 2, 4, 24, 2, 32, causal=False)
    params = jax.device_put(random_params(spec))
    net = networks.bind(spec, Runtime(), params)
    source = tokens_of([[4, 5, 6], [7]], 3)
    prompt = empty_prompt(2, task.room)._replace(source=source)
    options = {"sampler": "unmask", "greedy": True, "order": "left_to_right", "guidance": 0.5}
    found = sample(Mdm(), task, net, 2, prompt=prompt, block_size=4, steps=4, **options)

    @jax.jit
    def guided(canvas):
        hidden = [
            Mdm().denoise(task, net, net.encode(source._replace(ids=ids)), canvas)
            for ids in (source.ids, jnp.full_like(source.ids, 3))
        ]
        given, blind = (x @ params["embed_tokens.embedding"].T for x in hidden)
        return (blind + 1.5 * (given - blind)).at[..., [1, 3]].set(-jnp.inf).argmax(axis=2)

    canvas = np.full((2, 8), 3)
    for place in range(8):
        canvas[:, place] = guided(canvas)[:, place]
    texts = [row[: row.index(2)] if 2 in row else row for row in canvas.tolist()]
    assert rows_of(found.tokens) == [tuple(x for x in text if x) for text in texts]
