"""A server for each other kind of model gives what `generate` and `infill` do."""

from concurrent.futures import ThreadPoolExecutor

import openai
import published_models
import pytest
from servers import serving, untrained

SOURCES = ["red green", "blue", "black red blue", "green green", "red"]


def completions(server, prompts, **fields):
    """Asks for all at once, and checks that each stream joins to its text."""

    def complete(prompt):
        ask = {"model": "tiny", "prompt": prompt, "seed": 0} | fields
        text = server.client.completions.create(**ask).choices[0].text
        chunks = server.client.completions.create(**ask, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == text
        return text

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(complete, prompts))


def kinds_in(events):
    return {piece["kind"] for event in events for piece in event["pieces"]}


def test_a_bart_run(tmp_path, compilations):
    changes = {"method__objective": "cross_entropy", "sample__sampler": "confidence"}
    model = untrained(tmp_path, "two_step", sample__greedy=True, **changes)
    expected = model.generate(SOURCES)
    filled = model.infill("RED ___ BLUE", "red", tokens=2)
    with serving(model) as server:
        compilations.clear()
        assert completions(server, SOURCES) == expected
        assert completions(server, SOURCES[:1], max_tokens=2) == [" ".join(expected[0].split()[:2])]
        messages = [{"role": "user", "content": SOURCES[1]}]
        reply = server.client.chat.completions.create(model="tiny", messages=messages)
        assert reply.choices[0].message.content == expected[1]
        body = {"draft": "RED ___ BLUE", "source": "red", "tokens": 2, "stream": True}
        _, events = server.ask("/v1/infill", body)
        assert [piece["text"] for piece in events[0]["pieces"]] == ["RED", "▒▒", " BLUE"]
        assert events[-1]["text"] == filled
        assert server.ask("/v1/generate", {"prompt": "red", "steps": 3, "temperature": 2})[0] == 200
        assert compilations == []


def test_a_published_diffusion_model(compilations):
    model = published_models.opened("llada")
    prompts = ["a cat", "the dog sat down", "why"]
    expected = model.generate(prompts, chat=False, max_new_tokens=8, steps=4)
    filled = model.infill("a b___ c", tokens=3)
    with serving(model) as server:
        compilations.clear()
        assert completions(server, prompts, max_tokens=8, extra_body={"steps": 4}) == expected
        [gap] = completions(server, ["a b"], suffix=" c", max_tokens=3)
        assert f"a b{gap} c" == filled
        body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 8, "steps": 4}
        _, events = server.ask("/v1/generate", body | {"stream": True})
        assert [event["passes"] for event in events] == list(range(len(events)))
        assert events[0]["pieces"] == [{"text": "▒" * 8, "kind": "mask"}]
        _, reply = server.ask("/v1/chat/completions", body)
        assert reply["choices"][0]["message"]["content"] == events[-1]["text"] != ""
        assert compilations == []


@pytest.fixture(scope="module")
def inserting(tmp_path_factory):
    changes = {"data__source": "", "data__max_target_len": 24, "sample__sampler": "confidence"}
    model = untrained(tmp_path_factory.mktemp("insertion"), "dilm_m", **changes)
    with serving(model) as server:
        yield model, server


def test_an_insertion_model(inserting):
    model, server = inserting
    filled = model.infill("RED ___ BLUE", seed=0)
    [gap] = completions(server, ["RED "], suffix=" BLUE")
    assert f"RED {gap} BLUE" == filled != "RED  BLUE"
    assert completions(server, ["RED "], suffix=" BLUE", max_tokens=1) == gap.split()[:1]
    assert "___" not in completions(server, ["RED ___ RED "], suffix=" BLUE")[0]
    [rest] = completions(server, ["RED"])
    assert ["RED" + rest] == model.generate(num_samples=1, prefix="RED", seed=0)
    _, events = server.ask("/v1/infill", {"draft": ["GREEN", "RED"], "seed": 0, "stream": True})
    assert events[-1]["text"] == model.infill([["GREEN", "RED"]], seed=0)[0]
    assert kinds_in(events) == {"old", "new"}
    with pytest.raises(openai.BadRequestError, match="gives no logprobs"):
        completions(server, ["RED"], logprobs=1)


def test_an_edit_model(tmp_path):
    changes = {"sample__sampler": "confidence", "sample__greedy": True, "sample__steps": 2}
    changes |= {"method__reads_source": False, "data__max_source_len": 8}
    model = untrained(tmp_path, "edit", sample__threshold=0.05, **changes)
    texts = ["red  blue", "red green\tblue black\n" * 6]  # The second takes many windows.
    expected = model.generate(texts)
    assert all(result.edits for result in expected)
    with serving(model) as server:
        assert completions(server, texts) == expected
        for text, result in zip(texts, expected, strict=True):
            _, reply = server.ask("/v1/edit", {"text": text})
            assert [tuple(span.values()) for span in reply["edits"]] == result.edits
            _, events = server.ask("/v1/edit", {"text": text, "stream": True})
            for left_out, whole in (("added", text), ("rejected", result)):
                pieces = events[-1]["pieces"]
                assert "".join(x["text"] for x in pieces if x["kind"] != left_out) == whole
        messages = [{"role": "system", "content": "Fix."}, {"role": "user", "content": texts[0]}]
        assert server.ask("/v1/generate", {"messages": messages})[1]["text"] == expected[0]
        long = "red green\tblue black\n" * 120
        _, events = server.ask("/v1/edit", {"text": long, "stream": True})
        assert sum(len(x["text"]) for event in events for x in event["pieces"]) < 40 * len(long)
        assert len(events) > 200
        pieces = []
        for event in events:
            head, tail = event["kept"]
            pieces = [*pieces[:head], *event["pieces"], *pieces[len(pieces) - tail :]]
            assert "".join(x["text"] for x in pieces if x["kind"] != "added") == long
        assert server.ask("/v1/edit", {"text": ""})[1]["edits"] is not None
        assert server.ask("/v1/edit", {"text": "red " * 2049})[0] == 400
        assert server.ask("/v1/models")[1]["data"][0]["capabilities"] == ["edit"]
