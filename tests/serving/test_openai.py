"""A stock chat model's server, through the `openai` package and against `transformers`."""

import os
import random
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import stock_models
import torch
from helpers import command
from servers import Running, held_after, serving, until

import jaxdiff
from jaxdiff.inference.runner import Runner
from jaxdiff.main import main
from jaxdiff.serving.limits import MAX_BODY_BYTES

WORDS = [f"w{number}" for number in range(150)]
CHAT = [{"role": "system", "content": "w1 w2"}, {"role": "user", "content": "w3 w4 w5"}]
LONG = {"prompt": "w1", "max_tokens": 100, "min_length": 200}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    model, tokenizer = stock_models.save_language_model(
        folder, "llama", [*WORDS, "system"], chat=True, max_position_embeddings=400
    )
    return folder, model, tokenizer


@pytest.fixture(scope="module")
def model(stock):
    return jaxdiff.load(stock[0])


@pytest.fixture(scope="module")
def server(model):
    with serving(model, max_prompt_tokens=200, max_output_tokens=100, max_queue=5) as running:
        yield running


def reference(stock, messages, count):
    """Returns the text, the prompt's length and each token's log-probability."""
    _, model, tokenizer = stock
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    length = inputs["input_ids"].shape[1]
    output = model.generate(
        **inputs, max_new_tokens=count, return_dict_in_generate=True, output_logits=True
    )
    ids = output.sequences[0, length:]
    scores = torch.cat(output.logits).log_softmax(1)[range(len(ids)), ids]
    return tokenizer.decode(ids, skip_special_tokens=True), length, scores.tolist()


def chat(server, messages=CHAT, **fields):
    return server.client.chat.completions.create(model="tiny", messages=messages, **fields)


def is_idle(server):
    return not (server.service.engine.running or server.service.engine.waiting)


def test_a_conversation_gives_the_text_of_transformers_and_its_stream_the_same(server, stock):
    text, length, scores = reference(stock, CHAT, 12)
    reply = chat(server, max_completion_tokens=12, logprobs=True)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (text, "length")
    assert [x.logprob for x in choice.logprobs.content] == pytest.approx(scores, abs=1e-3)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, 12)

    options = {"stream": True, "stream_options": {"include_usage": True}, "logprobs": True}
    *chunks, last = chat(server, max_tokens=12, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(x.delta.content for x in choices) == text
    assert [x for each in choices for x in each.logprobs.content] == choice.logprobs.content
    assert [x.finish_reason for x in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (choices[0].delta.role, last.usage.total_tokens) == ("assistant", length + 12)


def test_a_next_turn_reads_only_what_is_new_and_has_the_same_text(server, stock):
    first = [{"role": "user", "content": " ".join(WORDS[:140])}]  # of three chunks
    reply = chat(server, first, max_tokens=9)
    assert reply.choices[0].message.content == reference(stock, first, 9)[0]
    chat(server, max_tokens=2)  # Another conversation comes between.
    second = [*first, reply.choices[0].message.model_dump(), {"role": "user", "content": "w7"}]
    again = chat(server, second, max_tokens=9)
    assert again.choices[0].message.content == reference(stock, second, 9)[0]
    assert again.usage.prompt_tokens_details.cached_tokens == reply.usage.total_tokens - 1


def test_the_cache_confirms_no_part_of_another_clients_prompt(server):
    def cached(words):
        reply = chat(server, [{"role": "user", "content": " ".join(words)}], max_tokens=2)
        return reply.usage.prompt_tokens_details.cached_tokens

    secret = WORDS[150:100:-1]
    cached(secret)
    assert [cached([*secret[:known], "w7"]) for known in (10, 11, 40)] == [0, 0, 0]
    assert cached(secret) > len(secret)


def test_a_stream_holds_back_what_may_become_a_stop_string(server, stock):
    words = reference(stock, CHAT, 12)[0].split()
    stop = f" {words[5]} {words[6][:2]}"
    text = " ".join(words).partition(stop)[0]
    [choice] = chat(server, max_tokens=12, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    chunks = chat(server, max_tokens=12, stop=[stop, "never"], stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text


def test_n_drawn_texts_are_those_of_generate(server, model):
    options = {"temperature": 1.3, "top_p": 0.9, "seed": 7}
    reply = server.client.completions.create(
        model="tiny", prompt=["w1 w2", "w3"], n=2, max_tokens=9, extra_body={"top_k": 20}, **options
    )
    prompts = ["w1 w2", "w1 w2", "w3", "w3"]
    expected = model.generate(prompts, chat=False, max_new_tokens=9, top_k=20, **options)
    assert [choice.text for choice in reply.choices] == expected
    assert len(set(expected)) == 4


def test_neighbours_change_no_text_and_no_length_or_number_compiles(server, compilations):
    rng = random.Random(0)
    bodies = [
        {
            "prompt": " ".join(rng.choices(WORDS, k=rng.choice([0, 1, 5, 64, 65, 66, 199]))),
            "max_tokens": rng.randrange(1, 40),
            "seed": rng.randrange(-(2**63), 2**63),
            "temperature": rng.choice([0, 0.5, 2]),
            "top_p": rng.choice([1, 0.6]),
            "top_k": rng.choice([0, 3, 999]),
            "repetition_penalty": rng.choice([1, 1.4]),
            "min_length": rng.choice([0, 30]),
        }
        for _ in range(32)
    ]

    def text(body):
        return server.ask("/v1/completions", body)[1]["choices"][0]["text"]

    alone = list(map(text, bodies))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(text, bodies)) == alone
    assert len(set(alone)) > 24
    assert compilations == []


def test_a_word_may_choose_another_sampler_but_a_number_may_not(server, stock):
    reply = chat(server, max_tokens=12, extra_body={"sampler": "plain"})
    assert reply.choices[0].message.content == reference(stock, CHAT, 12)[0]
    with pytest.raises(openai.BadRequestError, match="beams would compile another sampler"):
        chat(server, extra_body={"beams": 3})


def test_a_short_request_starts_within_three_steps_of_a_long_one(server):
    service = server.service
    with held_after(2) as allowed:
        long = service.start([service.job_for("w1")], {"min_length": 200}, lambda: None)
        until(lambda: not allowed._value and allowed._cond._waiters)
        [before] = long.take()
        short = service.start([service.job_for("w2")], {}, lambda: None, max_tokens=1)
        allowed.release(2)
        until(lambda: short.take() or short.is_finished)
        [after] = long.take()
    server.service.engine.abort(long)
    assert not after.finish_reason
    assert after.passes - before.passes <= 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_leaves_when_its_client_does(server, stream):
    until(lambda: is_idle(server))
    with held_after(2) as allowed:
        connection = server.send("/v1/completions", LONG | {"stream": stream})
        until(lambda: allowed._cond._waiters and not allowed._value)
        [runner] = server.service.engine._runners
        call = runner._texts[0].call
        connection.close()
        until(lambda: call.is_aborted)
        allowed.release()
        until(lambda: is_idle(server))


def test_a_full_queue_refuses_at_once_and_then_drains(server):
    with ThreadPoolExecutor(8) as pool:
        with held_after(0):
            replies = [pool.submit(server.ask, "/v1/completions", LONG) for _ in range(8)]
            until(lambda: server.service.engine.running + server.service.engine.waiting == 8)
            with pytest.raises(openai.RateLimitError):
                chat(server)
            assert server.ask("/health")[0] == 200
        assert [reply.result()[0] for reply in replies] == [200] * 8


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty is not supported"),
        ({"tools": [{"type": "function"}]}, 400, "tools is not supported"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format is not"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "top_logprobs: "),
        ({"temprature": 1}, 400, "Did you mean temperature"),
        ({"temperature": -1}, 400, "temperature must be above 0"),
        ({"top_k": 10**400}, 400, "top_k|range"),
        ({"top_k": 2**40, "temperature": 1}, 400, "top_k must be at most"),
        ({"quantize": "int8"}, 400, "quantize is fixed"),
        ({"n": 17}, 400, "n: .* 16"),
        ({"messages": []}, 400, "messages: "),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "content.0"),
        ({"messages": [{"role": "user", "content": "w1 " * 200}]}, 400, "may have 200"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "JSON"),
        ({"model": "gpt-4"}, 404, "one model, which is tiny"),
        ({"user": "a" * MAX_BODY_BYTES}, 413, "1,000,000 bytes"),
        (b"{", 400, "JSON"),
        (b"[]", 400, "object"),
        (b"[" * 9999, 400, "JSON"),
    ],
)
def test_a_refusal_has_openais_shape_and_names_its_cause(server, body, status, words):
    body = {"messages": CHAT} | body if isinstance(body, dict) else body
    found, reply = server.ask("/v1/chat/completions", body)
    assert (found, reply["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert re.search(words, reply["error"]["message"])


def test_what_changes_nothing_is_taken_and_no_prompt_is_cut(server):
    idle = {"frequency_penalty": 0, "tools": [], "user": "a", "stop": None, "logit_bias": {}}
    assert server.ask("/v1/completions", {"prompt": "w1", "max_tokens": 1} | idle)[0] == 200
    status, reply = server.ask("/v1/completions", {"prompt": "w1 " * 390})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert "391 tokens" in reply["error"]["message"]
    chunked = iter([b" " * MAX_BODY_BYTES, b"{}"])
    assert server.ask("/v1/completions", chunked)[0] == 413
    for path, body in {"edit": {"text": "a"}, "infill": {"draft": "___"}}.items():
        assert server.ask(f"/v1/{path}", body)[0] == 400


def test_a_fault_fails_its_own_request_and_logs_no_prompt(server, monkeypatch, warnings):
    def fail(runner, arrays, *_):
        raise RuntimeError(runner._texts[0].request.job.source)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "_advance", fail)
        assert server.ask("/v1/completions", {"prompt": "w77"})[0] == 500
    assert "RuntimeError" in warnings[0] and "w77" not in "".join(warnings)
    assert len(chat(server, n=3, max_tokens=2).choices) == 3


def test_it_describes_itself_and_refuses_other_sites(server):
    [card] = server.client.models.list().data
    assert (card.id, card.capabilities) == ("tiny", ["generate", "chat"])
    assert server.client.models.retrieve("tiny") == card
    assert server.ask("/nothing")[1]["error"]["message"].startswith("Not Found. Send a text to")
    assert 'jaxdiff_requests_total{route="other",status="404"} 1.0' in server.ask("/metrics")[1]
    assert server.ask("/health", headers={"Origin": server.url})[0] == 200
    for header in ({"Host": "example.com"}, {"Origin": "http://localhost:1"}, {"Origin": "null"}):
        assert server.ask("/v1/completions", {"prompt": "w1"}, header)[0] == 403


def test_another_address_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv("JAXDIFF_API_KEY", raising=False)
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("It listened."))
    assert main(["--mode=serve", "--model=absent", "--host=0.0.0.0"]) == 1
    assert "set JAXDIFF_API_KEY" in capsys.readouterr().err


def test_the_command_warms_up_asks_for_its_key_and_finishes_after_sigterm(stock):
    flags = ["--mode=serve", f"--model={stock[0]}", "--port=0", "--batch_size=1"]
    environment = os.environ | {"JAXDIFF_API_KEY": "secret"}
    with subprocess.Popen(
        command(*flags), stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            found = (re.search(r"Warming up at (\S+)\.", line) for line in process.stderr)
            server, key = Running(next(filter(None, found))[1]), {"Authorization": "Bearer secret"}
            assert server.ask("/health")[0] == server.ask("/v1/completions", LONG, key)[0] == 503
            until(lambda: server.ask("/health")[0] == 200, seconds=300)
            assert server.ask("/v1/models", headers={"Authorization": "Bearer wrong"})[0] == 401
            assert server.ask("/v1/models", headers=key)[1]["data"][0]["id"] == stock[0].name
            body = {"prompt": "w42", "n": 16, "max_tokens": 300, "min_length": 400, "stream": True}
            connection = server.send("/v1/completions", body, key)
            response = connection.getresponse()
            process.send_signal(signal.SIGTERM)
            assert response.read().count(b'"finish_reason": "length"') == 16
            assert process.wait(60) == 0
            assert "w42" not in process.stderr.read()
        finally:
            process.kill()


def test_the_terminal_chat_keeps_its_history_until_it_is_cleared(stock, monkeypatch, capsys):
    lines = iter(["w3 w4 w5", "w6", "w1 " * 500, "/clear", "w3 w4 w5", "/exit"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    flags = [f"--model={stock[0]}", "--system=w1 w2", "--max_new_tokens=6"]
    assert main(["--mode=chat", *flags]) == 0
    first = reference(stock, CHAT, 6)[0]
    later = [*CHAT, {"role": "assistant", "content": first}, {"role": "user", "content": "w6"}]
    output = capsys.readouterr()
    assert output.out.splitlines() == [first, reference(stock, later, 6)[0], first]
    assert "/clear starts afresh" in " ".join(output.err.split())
