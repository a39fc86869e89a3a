"""What editors, agents and benchmarks send, to a tiny model that knows a few texts by heart."""

import asyncio
import contextlib
import json

import pytest
import torch
import transformers
from published_models import FOLDER, opened
from servers import held_after, serving, until

from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.inference.call import Call
from jaxdiff.serving import guard, thinking

COLOUR = [{"role": "user", "content": "name a colour"}]
PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def server():
    with serving(opened("llama-bytes"), [PAGE], max_prompt_tokens=64, max_output_tokens=48) as x:
        yield x


def choice(server, **body):
    status, reply = server.ask(
        "/v1/chat/completions" if "messages" in body else "/v1/completions", body
    )
    assert status == 200, reply
    return reply["choices"][0]


def test_thinking_has_its_own_field_and_can_be_turned_off(server):
    message = choice(server, messages=COLOUR)["message"]
    assert message["content"] == "blue"
    assert "think>" not in message["reasoning_content"] != ""
    _, chunks = server.ask("/v1/chat/completions", {"messages": COLOUR, "stream": True})
    for field in ("content", "reasoning_content"):
        assert "".join(x["choices"][0]["delta"].get(field, "") for x in chunks) == message[field]
    off = {"enable_thinking": False}
    for fields in ({"reasoning_effort": "none"}, {"chat_template_kwargs": off}):
        message = choice(server, messages=COLOUR, **fields)["message"]
        assert message == {"role": "assistant", "content": "blue"}
    assert opened("llama-bytes").generate(COLOUR, chat_template_kwargs=off) == "blue"


@pytest.mark.parametrize("text", ["<think>\na <b\n</think>\n\nc", "<thin air", " a</think>b"])
def test_what_has_been_sent_of_the_thinking_and_the_answer_is_never_taken_back(text):
    whole = thinking.split(text, is_whole=True)
    for end in range(len(text) + 1):
        assert all(map(str.startswith, whole, thinking.split(text[:end], is_whole=False)))


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 4096},
        {"repetition_penalty": 1.0, "top_k": -1, "min_p": 0, "top_p": 0, "stop": ""},
        {"tool_choice": "none", "tools": [{"type": "function"}], "ignore_eos": False},
        {"messages": [COLOUR[0] | {"reasoning_content": "a", "cache_control": {}}]},
        {"temperature": 9, "top_p": 1e-39},
        {"temperature": 9, "min_p": 1},
    ],
)
def test_what_means_off_or_greedy_changes_nothing(server, fields):
    assert choice(server, **{"messages": COLOUR} | fields) == choice(server, messages=COLOUR)


def test_ignore_eos_writes_up_to_the_clamped_limit(server):
    body = {"messages": COLOUR, "ignore_eos": True, "max_tokens": 4096}
    _, reply = server.ask("/v1/chat/completions", body)
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["completion_tokens"] == 48


def test_a_closing_message_or_a_prefix_is_continued(server):
    start = "<think>\n\n</think>\n\n"
    closing = {"role": "assistant", "content": start}
    assert choice(server, messages=[*COLOUR, closing])["message"]["content"] == "blue"
    assert choice(server, messages=COLOUR, prefix=start)["message"]["content"] == "blue"


def test_several_choices_are_draws(server):
    _, reply = server.ask("/v1/completions", {"prompt": "x q", "n": 3, "seed": 1, "max_tokens": 9})
    drawn = opened("llama-bytes").generate(
        ["x q"] * 3, chat=False, temperature=1, seed=1, max_new_tokens=9
    )
    assert [each["text"] for each in reply["choices"]] == drawn
    assert len(set(drawn)) > 1


def test_logprobs_have_each_tokens_own_bytes_and_place(server):
    start = {"role": "assistant", "content": "thanks"}
    body = {"messages": [*COLOUR, start], "logprobs": True, "temperature": 9, "seed": 0}
    reply = choice(server, **body)
    parts = [bytes(token["bytes"]) for token in reply["logprobs"]["content"]]
    assert b"".join(parts).decode(errors="replace") == reply["message"]["content"]
    assert any(part >= b"\x80" for part in parts)

    reply = choice(server, prompt="step one", logprobs=0)
    tokens, offsets = reply["logprobs"]["tokens"], reply["logprobs"]["text_offset"]
    assert "".join(tokens) == reply["text"]
    assert all(map(reply["text"].startswith, tokens, offsets))


def test_token_ids_are_echoed_with_the_logprobs_of_transformers(server):
    folder = FOLDER / "llama-bytes"
    ids = transformers.AutoTokenizer.from_pretrained(folder)("the river runs far").input_ids
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        scores = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    reply = choice(server, prompt=[ids], echo=True, logprobs=1, max_tokens=1)
    first, *own, _ = reply["logprobs"]["token_logprobs"]
    assert first is None
    assert own == pytest.approx(scores[range(len(scores)), ids[1:]].tolist(), abs=1e-3)
    best = [max(top.values()) for top in reply["logprobs"]["top_logprobs"][1:-1]]
    assert best == pytest.approx(scores.max(1).values.tolist(), abs=1e-3)
    assert reply["text"].startswith("the river runs far")

    reply = choice(server, messages=COLOUR, logprobs=True, top_logprobs=3, max_tokens=2)
    for token in reply["logprobs"]["content"]:
        assert len(token["top_logprobs"]) == 3
        assert token["top_logprobs"][0]["logprob"] == token["logprob"]


def test_a_proxy_needs_the_key_and_another_site_its_flag(server):
    assert server.ask("/v1/models", headers={"X-Forwarded-For": "203.0.113.9"})[0] == 403
    assert server.ask("/v1/models", headers={"Origin": "http://localhost:1"})[0] == 403
    with contextlib.closing(server.send("/v1/models", headers={"Origin": PAGE})) as connection:
        response = connection.getresponse()
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, PAGE)


def test_a_stream_that_is_not_read_gives_up_its_place(monkeypatch):
    monkeypatch.setattr(guard, "UNREAD_SECONDS", 0.01, raising=False)
    statuses = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})

    async def receive():
        return {"type": "http.request"}

    async def never_read(message):
        statuses.append(message.get("status"))
        await asyncio.Event().wait()

    async def two_clients():
        guarded = guard.Guard(app, "", ["localhost"], [], [], 1, lambda: True)
        for _ in range(2):
            scope = {"type": "http", "method": "POST", "headers": [(b"host", b"localhost")]}
            await asyncio.wait_for(guarded(scope, receive, never_read), 30)

    asyncio.run(two_clients())
    assert statuses == [200, 200]


def test_one_request_takes_neither_all_places_nor_any_number_of_steps(server):
    engine = server.service.engine
    until(lambda: not engine.running)
    with held_after(0) as allowed:
        call = server.service.start([server.service.job_for("a")] * 5, {}, lambda: None)
        until(lambda: allowed._cond._waiters)
        assert (engine.running, engine.waiting) == (2, 3)
        engine.abort(call)
    status, reply = server.ask("/v1/completions", {"prompt": "a", "steps": 100_000})
    assert (status, reply["error"]["message"]) == (400, "At most 48 steps may be asked for.")


def test_a_prompt_that_is_far_too_long_is_not_tokenized(server, monkeypatch):
    monkeypatch.setattr(Tokenizer, "with_spans", lambda *_: pytest.fail("It was tokenized."))
    messages = [{"role": "user", "content": "<|im_end|>" * 90_000}]
    status, reply = server.ask("/v1/chat/completions", json.dumps({"messages": messages}))
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_a_fault_in_one_requests_callback_spares_its_neighbour(server):
    service = server.service
    until(lambda: not service.engine.running)
    with held_after(0):
        faulty, other = (service.start([service.job_for("a")], {}, lambda: None) for _ in range(2))
        faulty.receive = lambda answer: 1 / 0
    until(lambda: other.take() and other.is_finished)
    with pytest.raises(ZeroDivisionError):
        Call.take(faulty)
