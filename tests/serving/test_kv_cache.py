"""The paged KV cache: who holds which slots, and what happens when they run out."""

import contextlib
import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor

import jax
import published_models
import pytest
import stock_models
from servers import held_after, serving, until

import jaxdiff
from jaxdiff.config import resolution
from jaxdiff.inference import generation, programs
from jaxdiff.inference.kv_cache import UNUSED, KVCache
from jaxdiff.inference.memory_budget import bytes_a_token
from jaxdiff.inference.requests import Job, Request
from jaxdiff.inference.runner import Runner
from jaxdiff.serving.limits import Limits
from jaxdiff.serving.service import Service
from jaxdiff.utils.values import memory_size

WORDS = [f"w{number}" for number in range(60)]
LIMITS = {"max_prompt_tokens": 80, "max_output_tokens": 20}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    stock_models.save_language_model(folder, "gpt2", WORDS, max_position_embeddings=256)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    """A GPT-2 on the plain path, where `generate` pages nothing and is an independent reference."""
    loaded = jaxdiff.load(folder).loaded
    plain = resolution.changed(loaded.settings, {"model.kernels": "none"})
    return jaxdiff.Model(loaded.with_settings(plain))


@pytest.fixture(scope="module")
def server(model):
    least = 102 * bytes_a_token(model.loaded.sampling_spec)
    with serving(model, max_memory=least, **LIMITS) as running:
        yield running


def text_of(server, body):
    return server.ask("/v1/completions", body)[1]["choices"][0]["text"]


@pytest.mark.parametrize("seed", range(5))
def test_a_reused_slot_holds_its_prompts_token_and_no_text_writes_in_anothers(model, seed):
    rng = random.Random(seed)
    loaded, cache = model.loaded, KVCache(conversations=3)
    program = programs.Program(loaded.sampling_spec, None, loaded.mesh, 20).paged(40)
    cache.resize(program)

    def slots_of(owner):
        return cache.paged([], [[owner]], 20).slots[0, 0]

    held, running, ended, reused = {}, {}, [[]], 0
    for owner in range(1, 300):
        prompt = [*rng.choice(ended[-3:])[: rng.choice([2, 12, 12])], rng.randrange(2), 2]
        tokens = prompt + rng.choices(range(2), k=rng.randrange(5))
        while running and (not cache.with_room([0], prompt, len(tokens)) or rng.random() < 0.5):
            leaving = rng.choice(list(running))
            its_prompt, its_tokens = running.pop(leaving)
            cache.release(leaving, its_tokens[len(its_prompt) - 1 :])
            ended.append(its_tokens)
        cache.reserve(owner, 0, prompt, len(tokens))
        cache.next_chunks([owner], [], program, 1)
        known = cache.cached_tokens(owner)
        reused += known
        running[owner] = prompt, tokens
        for place, slot in enumerate(slots_of(owner)[: len(tokens)]):
            if place >= known:
                held[slot] = tokens[: place + 1]
        for each, (_, tokens) in running.items():
            slots = slots_of(each)
            starts = [tokens[: place + 1] for place in range(len(tokens))]
            assert [held[slot] for slot in slots[: len(tokens)]] == starts
            assert set(slots[len(tokens) :]) == {UNUSED}
    assert reused > 100 and UNUSED not in held


@pytest.mark.parametrize("capacity", range(12, 30))
def test_whether_a_guess_stays_cached_says_nothing_of_anothers_prompt(model, capacity):
    program = programs.Program(model.loaded.sampling_spec, None, model.loaded.mesh, 20)

    def cached_after_the_other(guess):
        cache = KVCache(conversations=8)
        cache.capacity = capacity
        for owner, prompt in enumerate(
            [[9, 9, 9, 9], guess, [4, 8, 2, 1, 7, 7], [9, 9, 9, 9], guess]
        ):
            cache.reserve(owner, 0, prompt, len(prompt) + 1)
            cache.next_chunks([owner], [], program, 1)
            if owner != 2:
                yield cache.cached_tokens(owner)
            cache.release(owner, prompt[-1:])

    assert list(cached_after_the_other([4, 8, 2, 1])) == list(cached_after_the_other([4, 8, 3, 1]))


def test_when_it_is_full_requests_wait_and_each_gets_its_own_text(model, server):
    rng = random.Random(0)
    prompts = [" ".join(rng.choices(WORDS, k=rng.choice([3, 20, 70, 78]))) for _ in range(24)]
    bodies = [{"prompt": prompt, "max_tokens": 20, "min_length": 100} for prompt in prompts]
    expected = model.generate(prompts, max_new_tokens=20, min_length=100)
    engine = server.service.engine
    with ThreadPoolExecutor(8) as pool:
        with held_after(0) as allowed:
            body = {"prompt": "w1 " * 70, "min_length": 100}
            long = [pool.submit(text_of, server, body) for _ in range(2)]
            until(lambda: engine.running + engine.waiting == 2 and allowed._cond._waiters)
            allowed.release()
            until(lambda: not allowed._value and allowed._cond._waiters)
            assert (engine.running, engine.waiting) == (1, 1)
        assert list(pool.map(lambda body: text_of(server, body), bodies)) == expected
    assert long[0].result() == long[1].result()
    assert len(set(expected)) > 8


def test_a_call_that_fails_with_the_pool_leaves_nothing_stale(model, server, monkeypatch, warnings):
    body = {"prompt": "w5 w6 w7 w8", "max_tokens": 9}
    expected = text_of(server, body)
    advance = programs.advance

    def fail(*arguments):
        advance(*arguments)
        raise RuntimeError

    with monkeypatch.context() as patch:
        patch.setattr(programs, "advance", fail)
        assert server.ask("/v1/completions", {"prompt": "w9"})[0] == 500
    _, reply = server.ask("/v1/completions", body)
    assert reply["choices"][0]["text"] == expected
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.fixture
def most_at_once(monkeypatch):
    """The number of texts in each call that takes passes."""
    counts, advance = [], Runner._advance

    def counted(runner, batch, *limits):
        counts.append(len(batch.texts))
        return advance(runner, batch, *limits)

    monkeypatch.setattr(Runner, "_advance", counted)
    return counts


@pytest.mark.parametrize("sequences", [None, 2])
def test_generate_waits_for_slots_and_writes_what_it_does_without_pages(
    model, folder, most_at_once, sequences
):
    rng = random.Random(1)
    prompts = [" ".join(rng.choices(WORDS, k=rng.randrange(97, 128))) for _ in range(7)]
    options = {"max_new_tokens": 9, "temperature": 1.0, "seed": 3, "batch_size": 4}
    options["num_return_sequences"] = sequences
    expected = model.generate(prompts, **options)
    assert jaxdiff.load(folder).generate(prompts, **options) == expected
    assert max(most_at_once) == 4
    most_at_once.clear()
    limited = jaxdiff.load(folder, max_memory=300 * bytes_a_token(model.loaded.sampling_spec))
    assert limited.generate(prompts, **options) == expected
    assert max(most_at_once) == 2


def test_a_next_turn_in_python_reads_only_what_is_new(model, folder):
    loaded = jaxdiff.load(folder).loaded
    config = loaded.configure(options={"max_new_tokens": 8, "min_length": 200, "greedy": True})

    def answer(source):
        [found] = generation.answers(loaded, [Request(source, config.sampler)], config)
        assert found.ids == generation.generate_ids(model.loaded, source, config)
        return found

    first = list(range(5, 17))
    second = [*first, *answer(first).ids, *range(20, 30)]  # in a wider pool
    assert answer(second).cached_tokens == len(first) + 7
    assert answer(second).cached_tokens == 0
    assert answer([6, *second]).cached_tokens == 0


def test_rows_with_caches_of_their_own_wait_too(most_at_once):
    model = published_models.opened("sdar")
    prompts, options = ["a", "b c", "d", "e f g"], {"max_new_tokens": 4, "seed": 0}
    expected = model.generate(prompts, **options)
    assert max(most_at_once) == 4
    with pytest.raises(jaxdiff.UserError, match="max_memory must be 1MB or more"):
        jaxdiff.Model(dataclasses.replace(model.loaded, max_memory=99)).generate("a", **options)

    loaded = model.loaded
    config = loaded.configure(options={"max_new_tokens": 4})
    request = next(generation._requests(loaded, [Job("a")], config, loaded.encoder(config)))
    [(runner, _)] = generation._offline(loaded, config, 1)._by_runner([request], KVCache())
    arrays = programs.start(runner.program, runner._shared, runner._rows([request]))
    one_row = sum(x.nbytes for x in jax.tree.leaves(arrays))
    limited = jaxdiff.Model(dataclasses.replace(loaded, max_memory=5 * one_row))
    most_at_once.clear()
    assert limited.generate(prompts, **options) == expected
    assert max(most_at_once) == 2


def test_a_server_that_could_not_hold_its_longest_request_does_not_start(model):
    too_little = 102 * bytes_a_token(model.loaded.sampling_spec) - 1
    loaded = dataclasses.replace(model.loaded, max_memory=too_little)
    with (
        contextlib.closing(Service(loaded, Limits(**LIMITS))) as service,
        pytest.raises(jaxdiff.UserError, match="must be 1MB or more"),
    ):
        service.warm_up()


def test_sizes_are_read_as_people_write_them():
    sizes = {"500MB": 5 * 10**8, "1.5 gb": 15 * 10**8, "2GiB": 2**31, "8G": 8 * 10**9, 4096: 4096}
    assert {size: memory_size("size", size) for size in sizes} == sizes
    for wrong in ("lots", -1, 0, True):
        with pytest.raises(jaxdiff.UserError, match="size must be"):
            memory_size("size", wrong)
