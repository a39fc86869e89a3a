"""The buffer, infilling and the flags of the insertion samplers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    Stub,
    empty_prompt,
    keys_for,
    random_stub,
    rows_of,
    sample,
    to_the_end,
    tokens_of,
)

from jaxdiff import UserError
from jaxdiff.data.infilling import encode_draft
from jaxdiff.data.tokenizer import Tokenizer, learn_backend
from jaxdiff.methods import METHODS
from jaxdiff.methods.dilm_s import noise_schedule
from jaxdiff.sampling import insertion
from jaxdiff.types import Task, Vocabulary

NAMES = [name for name, method in METHODS.items() if method().needs.scalar_head]
NEW, X, Y, Z = 3, 4, 5, 6


def task_of(room):
    return Task(Vocabulary(7, 0, 1, 2), room, room, mean_target=10.0)


def writer(missing):
    """Writes only NEW, and expects `missing(tokens present, t)` more, evenly over the gaps."""

    def function(tokens, time):
        each = jnp.log(missing(tokens.length - 1, time) / tokens.length + 1e-30)
        return jnp.zeros((*tokens.ids.shape, 8)).at[..., NEW].set(50).at[..., -1].set(each[:, None])

    return Stub(function, 7)


def prompt_of(open_gaps, expected, room, rows=200):
    prompt = empty_prompt(rows, room)._replace(
        given=tokens_of([[X, Y, Z]] * rows, room), expected=jnp.full(rows, expected)
    )
    return prompt._replace(open_gaps=jnp.tile(np.isin(np.arange(room + 1), open_gaps), (rows, 1)))


def test_insert_equals_list_insertion():
    rng = np.random.default_rng(0)
    rows = [rng.integers(3, 7, size=rng.integers(9)).tolist() for _ in range(300)]
    tokens, ids = tokens_of(rows, 8), rng.integers(10, 99, size=(300, 9))
    is_open = (rng.random((300, 9)) < 0.7) & (np.arange(9) <= np.array(tokens.length)[:, None])
    inserts = is_open & (rng.random((300, 9)) < 0.6)
    state = insertion.GrowingText(tokens, jnp.array(is_open), jnp.zeros(300))
    state = jax.jit(insertion.insert, static_argnums=0)(
        task_of(8), state, insertion.Insertions(inserts, ids, state.pending)
    )
    for number, (row, grown) in enumerate(zip(rows, rows_of(state.tokens), strict=True)):
        flags, wanted = is_open[number, : len(row) + 1].tolist(), np.flatnonzero(inserts[number])
        fitting = wanted[: 8 - len(row)]
        for gap in fitting[::-1]:
            row.insert(gap, ids[number, gap])
            flags.insert(gap, True)
        assert list(grown) == row
        assert state.open_gaps[number].tolist() == flags + [False] * (9 - len(flags))
        assert state.pending[number] == len(wanted) - len(fitting)


@pytest.mark.parametrize("name", NAMES)
def test_infilling_adds_about_the_tokens_asked_for_and_only_in_open_gaps(name):
    method, task = METHODS[name](), task_of(60)
    # Heads that know nothing of the text's length beyond what the time says.
    flat = {
        "dilm_s": lambda m, t: noise_schedule(method, task).total(t),
        "dilm_m": lambda m, t: m * t / (1 - t),
    }
    net = writer(flat.get(name, lambda m, t: 1e-9))
    prompt = prompt_of([1], 0.0, 60, rows=400)._replace(
        expected=jnp.repeat(jnp.array([4.0, 16.0]), 200)
    )
    both = rows_of(sample(method, task, net, 400, prompt=prompt, steps=200).tokens)
    for expected, rows in ((4, both[:200]), (16, both[200:])):
        assert all(row == (X, *[NEW] * (len(row) - 3), Y, Z) for row in rows)
        assert np.mean([len(row) - 3 for row in rows]) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("room", "steps", "flagged"), [(20, 300, False), (20, 2, True), (4, 300, True)]
)
def test_running_out_of_steps_or_room_is_flagged(name, room, steps, flagged):
    net = writer(lambda m, t: (8.0 - m) * (1e6 if name == "ilm" else 1) * (m < 8))
    output = sample(METHODS[name](), task_of(room), net, rows=32, steps=steps)
    assert output.tokens.length.max() <= room
    assert ((output.tokens.length < 8) == flagged).all()
    assert (output.unfinished == flagged).all()


def jumps(net, room, prompt, **options):
    """The output, and for each row the passes that it took after the survey of the empty text."""
    method = METHODS["dilm_s"]()

    @jax.jit
    def run():
        sampler = method.sampler(
            task_of(room), net, prompt, method.options(sampler="jumps", **options)
        )
        output, passes, *_ = to_the_end(sampler, keys_for(len(prompt.expected)))
        return output, passes

    return run()


def test_jumps_take_at_most_two_passes_a_token_even_if_the_counts_mislead():
    net = writer(lambda m, t: jnp.where(m == 0, 3.0, 1.2 + jnp.sin(40 * t + m)))
    output, passes = jumps(net, 12, empty_prompt(500, 12), steps=10**5)
    assert len(set(output.tokens.length.tolist())) > 8
    assert (passes - 2 * output.tokens.length).max() == 1


@pytest.mark.parametrize(
    ("room", "steps", "flagged"), [(20, 300, False), (20, 3, True), (4, 300, True)]
)
def test_jumps_fill_only_open_gaps_and_flag_running_out(room, steps, flagged):
    output, _ = jumps(
        writer(lambda m, t: (8.0 - m) * (m < 8)), room, prompt_of([1], 5.0, room, 32), steps=steps
    )
    assert all(row == (X, *[NEW] * (len(row) - 3), Y, Z) for row in rows_of(output.tokens))
    assert ((output.tokens.length == 8) != flagged).all()
    assert (output.unfinished == flagged).all()


@pytest.mark.parametrize("name", NAMES)
def test_computing_on_the_width_in_use_leaves_the_tokens_unchanged(name, monkeypatch):
    assert insertion.buffer_widths(47) == [18, 24, 36, 47]

    def function(tokens, time):
        return (
            random_stub(7)
            .function(tokens, time)
            .at[..., -1]
            .set(jnp.log(jnp.maximum(32 - tokens.length, 1e-9) / tokens.length)[:, None])
        )

    arguments = METHODS[name](), task_of(46), Stub(function, 7)
    options = {"steps": 100, "prompt": prompt_of([0, 2], 30.0, 46, rows=4)}
    narrow = rows_of(sample(*arguments, **options).tokens)
    monkeypatch.setattr(insertion, "buffer_widths", lambda full: [full])
    assert max(map(len, narrow)) > 24
    assert rows_of(sample(*arguments, **options).tokens) == narrow


@pytest.mark.parametrize(
    ("draft", "text", "gaps"),
    [
        ("the ___ sat on _____.", "the sat on.", [1, 3]),
        ("___ cat ___ ___", "cat", [0, 1]),
        ("___", "", [0]),
        (["cat", "the mat"], "cat the mat", [0, 1, 3]),
    ],
)
def test_drafts(draft, text, gaps):
    tokenizer = Tokenizer(learn_backend("bpe", ["the cat sat on the mat ."], 300))
    assert encode_draft(tokenizer, draft, "Draft 1") == (tokenizer.encode([text])[0], gaps)
    with pytest.raises(UserError, match="Draft 1 has no gap"):
        encode_draft(tokenizer, text, "Draft 1")
