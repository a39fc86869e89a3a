"""The server's paged KV cache: who holds which slots, and what happens when they run out."""

import random
from concurrent.futures import ThreadPoolExecutor

import published_models
import pytest
import stock_models
from servers import held_after, serving, until

import jaxdiff
from jaxdiff.config import resolution
from jaxdiff.distributed import sharding
from jaxdiff.inference import programs
from jaxdiff.inference.kv_cache import UNUSED, KVCache, bytes_a_token
from jaxdiff.main import memory_size
from jaxdiff.serving.limits import Limits
from jaxdiff.serving.service import Service

WORDS = [f"w{number}" for number in range(60)]
LIMITS = {"max_prompt_tokens": 80, "max_output_tokens": 20}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A GPT-2 on the plain path, where the other servers' tests have a Llama on the kernels."""
    folder = tmp_path_factory.mktemp("gpt2")
    stock_models.save_language_model(folder, "gpt2", WORDS, max_position_embeddings=128)
    engine = jaxdiff.load(folder).engine
    plain = resolution.changed(engine.settings, {"model.kernels": "none"})
    return jaxdiff.Model(engine.with_settings(plain))


@pytest.fixture(scope="module")
def server(model):
    least = 102 * bytes_a_token(model.engine.sampling_spec)
    with serving(model, max_memory=least, **LIMITS) as running:
        yield running


def text_of(server, body):
    return server.ask("/v1/completions", body)[1]["choices"][0]["text"]


@pytest.mark.parametrize("seed", range(5))
def test_a_reused_slot_holds_its_prompts_token_and_no_text_writes_in_anothers(model, seed):
    rng = random.Random(seed)
    mesh = sharding.make_mesh()
    cache = KVCache(model.engine.sampling_spec, mesh, capacity=40, conversations=3)
    held, running, ended, reused = {}, {}, [[]], 0
    for owner in range(1, 300):
        prompt = [*rng.choice(ended[-3:])[: rng.choice([2, 12, 12])], rng.randrange(2), 2]
        tokens = prompt + rng.choices(range(2), k=rng.randrange(5))
        while running and (not cache.has_room(len(tokens)) or rng.random() < 0.5):
            leaving = rng.choice(list(running))
            cache.release(leaving, *running[leaving])
            ended.append(running.pop(leaving)[1])
        known = cache.reserve(owner, prompt, len(tokens))
        reused += known
        running[owner] = prompt, tokens
        for place, slot in enumerate(cache.table([owner], 20)[0, : len(tokens)]):
            if place >= known:
                held[slot] = tokens[: place + 1]
        for each, (_, tokens) in running.items():
            [slots] = cache.table([each], 20)
            starts = [tokens[: place + 1] for place in range(len(tokens))]
            assert [held[slot] for slot in slots[: len(tokens)]] == starts
            assert set(slots[len(tokens) :]) == {UNUSED}
    assert reused > 100 and UNUSED not in held


def test_when_it_is_full_requests_wait_and_each_gets_its_own_text(model, server):
    rng = random.Random(0)
    prompts = [" ".join(rng.choices(WORDS, k=rng.choice([3, 20, 70, 78]))) for _ in range(24)]
    bodies = [{"prompt": prompt, "max_tokens": 20, "min_length": 100} for prompt in prompts]
    expected = model.generate(prompts, max_new_tokens=20, min_length=100)
    scheduler = server.service.scheduler
    with ThreadPoolExecutor(8) as pool:
        with held_after(0) as allowed:
            body = {"prompt": "w1 " * 70, "min_length": 100}
            long = [pool.submit(text_of, server, body) for _ in range(2)]
            until(lambda: scheduler.running + scheduler.waiting == 2 and allowed._cond._waiters)
            allowed.release()
            until(lambda: not allowed._value and allowed._cond._waiters)
            assert (scheduler.running, scheduler.waiting) == (1, 1)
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


def test_a_budget_that_cannot_hold_or_would_do_nothing_is_refused(model):
    too_little = 102 * bytes_a_token(model.engine.sampling_spec) - 1
    with pytest.raises(jaxdiff.UserError, match="must be 1MB or more"):
        Service(model.engine, Limits(max_memory=too_little, **LIMITS))
    with pytest.raises(jaxdiff.UserError, match="lower --batch_size"):
        Service(published_models.opened("llada").engine, Limits(max_memory=10**9))


def test_sizes_are_read_as_people_write_them():
    sizes = ["500MB", "1.5 gb", "2GiB", "8G", "4096"]
    assert list(map(memory_size, sizes)) == [5 * 10**8, 15 * 10**8, 2**31, 8 * 10**9, 4096]
    with pytest.raises(ValueError, match="lots"):
        memory_size("lots")
