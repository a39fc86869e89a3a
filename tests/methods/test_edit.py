"""Edit diffusion: its alignment, its loss and its samplers, with no trained network."""

import dataclasses
import functools
import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import (
    Stub,
    batch_of,
    empty_prompt,
    keys_for,
    optimised_jit,
    random_stub,
    rows_of,
    sample,
    tokens_of,
)

from jaxdiff.diffusion.alignment import BLANK, align
from jaxdiff.diffusion.edits import EditCounts, Edits
from jaxdiff.evaluation import edit_scores
from jaxdiff.methods.dilm_m import DilmM
from jaxdiff.methods.edit import Edit, Path, aligned, edit_losses
from jaxdiff.sampling.likely_edits import without_broken_words
from jaxdiff.types import Batch, Task, Vocabulary

PAD, BOS, EOS, A, B, C = range(6)
SIZE, ROOM, TINY, _ = 6, 4, 1e-30, BLANK
TASK = Task(Vocabulary(SIZE, PAD, BOS, EOS), ROOM, ROOM, 2.6)
DATA = {(): 0.1, (A, B): 0.3, (B, A, A): 0.35, (C, C): 0.25}
# From the source A B: each target's columns, written out by hand.
PATHS = {
    (): [(A, _), (B, _)],
    (A, B): [(A, A), (B, B)],
    (B, A, A): [(_, B), (A, A), (B, A)],
    (C, C): [(A, C), (B, C)],
}


@functools.cache
def distance(start, end):
    if not (start and end):
        return len(start + end)
    last = distance(start[:-1], end[:-1]) + (start[-1] != end[-1])
    return min(last, distance(start[:-1], end) + 1, distance(start, end[:-1]) + 1)


def test_an_alignment_spells_both_texts_with_the_fewest_edits():
    rng = np.random.default_rng(0)
    starts, ends = ([tuple(rng.integers(3, 7, rng.integers(9))) for _ in range(300)] for _ in "ab")
    first, second = tokens_of(starts, 8), tokens_of(ends, 10)
    matches = first.ids[:, :, None] == second.ids[:, None]
    path = jax.jit(align)(first, second, matches, rng.uniform(-1, 1, (300, 8, 10)))
    for start, end, top, bottom in zip(starts, ends, *map(np.array, path), strict=True):
        assert (tuple(top[top != BLANK]), tuple(bottom[bottom != BLANK])) == (start, end)
        assert (top != bottom).sum() == distance(start, end)


@pytest.mark.parametrize("like", [0, 1])
def test_a_tie_goes_to_the_substitute_that_is_more_alike(like):
    likeness = jnp.eye(2)[None, None, like]
    path = align(tokens_of([[3]], 1), tokens_of([[4, 5]], 2), likeness < 0, likeness)
    assert path.start[0].tolist().index(3) == like


def test_a_false_start_goes_whole_and_the_word_after_it_gets_the_capital():
    task = dataclasses.replace(TASK, spelling=np.array([0, 1, 2, A, A, C], np.int32).tobytes())
    path = aligned(task, random_stub(SIZE).head(), tokens_of([[A, C, B]], 3), tokens_of([[A]], 1))
    assert path.end[0, :3, 0].tolist() == [_, _, A]


def test_a_count_above_one_costs_a_sure_edit_nothing_and_still_corrects_a_wrong_one():
    def count_loss(delete):
        never = jnp.full((1, 3), -jnp.inf)
        zeros = jnp.zeros((1, 5, SIZE + 1)), jnp.zeros((1, 5, 1)), jnp.zeros((1, 5))
        counts = EditCounts(delete, never[:, :2], never, *zeros)
        path = Path(jnp.array([[[A], [B]]]), jnp.array([[[_], [B]]]), jnp.zeros((1, 2), int))
        losses = edit_losses(Edit(), keys_for(1), None, random_stub(SIZE).head(), counts, path)
        return losses["count_loss"].sum()

    slopes = jax.jit(jax.grad(count_loss))
    np.testing.assert_allclose(slopes(jnp.full((1, 2), 3.0)), [[0, 1]])
    np.testing.assert_allclose(slopes(jnp.log(jnp.full((1, 2), 0.25))), [[-0.75, 0.25]])


class BestHeads(Stub):
    """The expected edits of each state, by enumerating which columns of each path are mended."""

    def __init__(self, paths):
        mass = np.zeros((SIZE**ROOM, ROOM + 1, ROOM + 1))  # by the state, edits left and made
        counts = np.zeros((*mass.shape, ROOM + 2, 3, SIZE))
        for target, columns in paths.items():
            differing = [i for i, (old, new) in enumerate(columns) if old != new]
            for size in range(len(differing) + 1):
                for left in itertools.combinations(differing, size):
                    row = [old if i in left else new for i, (old, new) in enumerate(columns)]
                    state = [token for token in row if token != BLANK]
                    cell = (
                        int(np.dot(state, SIZE ** np.arange(len(state)))),
                        size,
                        len(differing) - size,
                    )
                    mass[cell] += DATA[target]
                    for i in left:
                        old, new = columns[i]
                        kind = 2 if old == BLANK else int(new != BLANK)
                        position = sum(token != BLANK for token in row[: i + 1])
                        counts[*cell, position, kind, max(new, 0)] += DATA[target]

        def function(tokens, time):
            text = jnp.where(tokens.ids > EOS, tokens.ids, 0)[:, 1 : ROOM + 1]
            state, t, each = (
                text @ SIZE ** np.arange(ROOM),
                time[:, None, None],
                np.arange(ROOM + 1),
            )
            chance = t ** each[:, None] * jnp.maximum(1 - t, 1e-6) ** each
            total = (chance * jnp.asarray(mass)[state]).sum(axis=(1, 2)) + TINY
            expected = jnp.einsum("blm,blmpkv->bpkv", chance, jnp.asarray(counts)[state])
            spare = (0, 0), (0, tokens.ids.shape[1] - ROOM - 2), (0, 0), (0, 0)
            expected = jnp.pad(expected / (total * time)[:, None, None, None], spare)
            return expected.reshape(*tokens.ids.shape, -1)

        super().__init__(function, SIZE)

    def edits(self, hidden):
        expected = hidden.reshape(*hidden.shape[:2], 3, SIZE)
        logits = jnp.pad(jnp.log(expected + TINY), ((0, 0), (0, 0), (0, 0), (0, 1)))
        return jnp.log(expected.sum(axis=3) + TINY), logits[:, :, 1], logits[:, :, 2]


def prompts(rows, has_source):
    prompt = empty_prompt(rows, ROOM)
    return prompt._replace(source=tokens_of([[BOS, A, B, EOS]] * rows, 4)) if has_source else prompt


@pytest.mark.parametrize("has_source", [False, True])
def test_the_exact_sampler_returns_the_distribution(has_source):
    net = BestHeads(PATHS if has_source else {text: [(_, x) for x in text] for text in DATA})
    prompt = prompts(1000, has_source)
    output = sample(Edit(), TASK, net, 1000, prompt=prompt, jit=optimised_jit, steps=200)
    seen = Counter(rows_of(output.tokens))
    observed = np.array([seen[text] for text in DATA])
    assert observed.sum() > 0.98 * 1000  # Two edits in one step can clash.
    expected = observed.sum() * np.array(list(DATA.values()))
    assert scipy.stats.chisquare(observed, expected).pvalue > 1e-3


def test_from_a_source_the_loss_has_its_minimum_at_the_best_heads():
    targets = [text for text, p in DATA.items() for _ in range(round(8000 * p))]
    batch = Batch(prompts(8000, True).source, tokens_of(targets, ROOM))

    def loss(offsets):
        net = BestHeads(PATHS)
        best = net.edits
        net.edits = lambda hidden: (best(hidden)[0] + offsets, *best(hidden)[1:])
        return Edit(weight_offset=0.2).loss(TASK, net, batch, keys_for(8000), 0.0).total.mean()

    value, slopes = jax.jit(jax.value_and_grad(loss))(jnp.zeros(3))
    assert value < 5  # An edit that the heads rule out would cost 69.
    assert abs(slopes).max() < 0.03


def test_from_an_empty_start_the_loss_is_that_of_dilm_m():
    net = random_stub(SIZE)
    batch = batch_of([[], [A], [B, C, A], [C, C, A, B]] * 8, ROOM)

    def only_inserts(tokens, time):
        return jnp.concatenate(
            [net.function(tokens, time), jnp.log(time)[:, None, None] + 0 * tokens.ids[..., None]],
            2,
        )

    def edits(hidden):
        never = jnp.full(hidden.shape[:2], -jnp.inf)
        log_counts = jnp.stack([never, never, hidden[..., -2] - hidden[..., -1]], axis=2)
        return log_counts, hidden[..., :-1], hidden[..., :-1]

    inserting = Stub(only_inserts, SIZE)
    inserting.edits = edits
    found, expected = (
        jax.jit(lambda keys, m=method, n=own: m.loss(TASK, n, batch, keys, 0.0))(keys_for(32))
        for method, own in ((Edit(), inserting), (DilmM(), net))
    )
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), found, expected
    )


@pytest.mark.parametrize(("threshold", "text"), [(0.5, (A, C)), (0.75, (A, B))])
def test_the_threshold_says_how_sure_an_edit_must_be(threshold, text, monkeypatch):
    monkeypatch.setitem(DATA, (A, C), 0.7)
    net = BestHeads({(A, B): PATHS[A, B], (A, C): [(A, A), (B, C)]})
    options = {"sampler": "confidence", "greedy": True, "threshold": threshold}
    output = sample(Edit(), TASK, net, 1, prompt=prompts(1, True), steps=1, **options)
    assert rows_of(output.tokens) == [text]
    assert not output.unfinished[0], "No second pass is needed to confirm."


@pytest.mark.parametrize("sampler", ["paper", "confidence"])
def test_given_tokens_and_closed_gaps_stay_as_they_are(sampler):
    task = Task(Vocabulary(12, PAD, BOS, EOS), 16, 16, 8.0)
    prompt = empty_prompt(64, 16)._replace(
        given=tokens_of([[9, 10, 11]] * 64, 16), open_gaps=jnp.tile(jnp.arange(17) == 2, (64, 1))
    )
    net = random_stub(12)
    net.edits = lambda hidden: (hidden[..., -3:] + jnp.array([0, 0, 3]), hidden, -hidden)
    output = sample(Edit(), task, net, 64, prompt=prompt, sampler=sampler, steps=6)
    texts = rows_of(output.tokens)
    assert {(*text[:2], text[-1]) for text in texts} == {(9, 10, 11)}
    assert len(set(texts)) > 8


def test_edits_are_scored_by_precision_recall_and_f05():
    sources = ["the cat sat down", "a dog ran"]
    texts = ["The cat sat down!", "a dog ran"]
    scores = edit_scores.score(sources, texts, [["The cat sat down."], ["A dog ran."]])
    precision, recall = 1 / 2, 1 / 4
    f05 = 1.25 * precision * recall / (0.25 * precision + recall)
    assert [x.value / 100 for x in scores.values()] == pytest.approx([precision, recall, f05])


@pytest.mark.parametrize(("likeliest", "text"), [(0.6, (A, B, C)), (0.4, (A, B))])
def test_a_source_gets_no_token_that_is_a_mere_guess(likeliest, text, monkeypatch):
    paths = {(A, B, new): [(A, A), (B, B), (_, new)] for new in (A, B, C)}
    for target in paths:
        monkeypatch.setitem(DATA, target, likeliest if target[2] == C else (1 - likeliest) / 2)
    options = {"sampler": "confidence", "greedy": True, "steps": 1}
    output = sample(Edit(), TASK, BestHeads(paths), 1, prompt=prompts(1, True), **options)
    assert rows_of(output.tokens) == [text]


@pytest.mark.parametrize(("likeliest", "text"), [(0.7, (A, C)), (0.55, (A, B))])
def test_a_token_is_not_replaced_by_a_mere_guess(likeliest, text):
    net = random_stub(SIZE)

    def edits(hidden):
        log_counts = jnp.full((*hidden.shape[:2], 3), -jnp.inf).at[:, 2, 1].set(0.0)
        chances = jnp.array([0, 0, 0, 1 - likeliest, 0, likeliest, 0])
        logits = jnp.broadcast_to(jnp.log(chances + TINY), hidden.shape)
        return log_counts, logits, logits

    net.edits = edits
    options = {"sampler": "confidence", "greedy": True, "steps": 1, "threshold": 0.6}
    output = sample(Edit(), TASK, net, 1, prompt=prompts(1, True), **options)
    assert rows_of(output.tokens) == [text]


@pytest.mark.parametrize(
    ("joins", "edited", "unsure", "made"),
    [
        ("-++-", "++++", "----", "++++"),
        ("-++-", "++++", "-+--", "---+"),  # The next word is another matter.
        ("-++-", "-++-", "+---", "----"),  # The first piece may have to go too.
        ("-+++", "+-++", "---+", "+---"),  # In a script without spaces, only neighbours are lost.
    ],
)
def test_the_pieces_of_a_word_are_edited_together_or_not_at_all(joins, edited, unsure, made):
    def flags(signs):
        return jnp.array([[sign == "+" for sign in signs]])

    is_first = flags("+---")
    edits = Edits(flags(edited) & ~is_first, flags(edited) & is_first, flags("+++++"), None)
    kept = without_broken_words(edits, flags(unsure), flags(joins))
    np.testing.assert_array_equal(kept.deletes | kept.substitutes, flags(made))
    is_inside = flags(joins) & (flags(edited) | flags(unsure)) & ~flags(made)
    np.testing.assert_array_equal(kept.inserts[:, :-1], ~is_inside)
