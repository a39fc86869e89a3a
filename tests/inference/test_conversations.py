"""Chats, stop strings, lengths, seeds and log-probabilities on stock models."""

import json

import numpy as np
import pytest
import stock_models
import torch
from helpers import read_lines, write_pairs
from stock_models import SOURCES

import jaxdiff
from jaxdiff import UserError
from jaxdiff.inference import loaded_model
from jaxdiff.main import main
from jaxdiff.utils.randomness import fresh_seed

ROLES = "assistant", "user", "assistant", "user"  # The tiny vocabulary has no word for a system.
CHAT = [{"role": role, "content": text} for role, text in zip(ROLES, SOURCES[1:], strict=False)]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    peer, tokenizer = stock_models.save_language_model(folder, "llama", chat=True)
    return jaxdiff.load(folder), peer, tokenizer


def test_a_list_of_messages_is_one_conversation(stock):
    model, peer, tokenizer = stock
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    written = peer.generate(
        **prompt, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
    )
    ids = written.sequences[0, prompt["input_ids"].shape[1] :]
    expected = torch.cat(written.logits).log_softmax(1)[range(len(ids)), ids]
    text = model.generate(CHAT, max_new_tokens=8)
    assert text == tokenizer.decode(ids, skip_special_tokens=True) != ""
    assert model.generate([CHAT, {"messages": CHAT}], max_new_tokens=8) == [text, text]
    assert model.generate([CHAT, CHAT], prefix=["", "w1"], max_new_tokens=8)[0] == text
    assert list(model.stream(CHAT, max_new_tokens=8))[-1] == text
    for result in (text, model.generate(CHAT, max_new_tokens=8, sampler="plain")):
        assert result.tokens == ids.tolist()
        np.testing.assert_allclose(result.logprobs, expected, atol=1e-4)

    answer = tokenizer("w1 w2", add_special_tokens=False)["input_ids"] + [tokenizer.eos_token_id]
    with torch.no_grad():
        logits = peer(torch.tensor([prompt["input_ids"][0].tolist() + answer[:-1]])).logits[0, -3:]
    nll = torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
    assert model.score("w1 w2", CHAT).nll == pytest.approx(nll, abs=1e-3)
    whole = [*CHAT, {"role": "assistant", "content": "w1 w2"}]
    assert model.score(whole).nll == pytest.approx(nll, abs=1e-3)


def test_a_chat_model_can_go_on_from_plain_text(stock):
    model, peer, tokenizer = stock
    ids = peer.generate(**tokenizer("w1 w2", return_tensors="pt"), max_new_tokens=8)[0]
    text = model.generate("w1 w2", chat=False, max_new_tokens=8)
    assert "w1 w2" + text == tokenizer.decode(ids, skip_special_tokens=True)
    assert text != model.generate("w1 w2", max_new_tokens=8)


def test_a_text_ends_before_a_stop_string_and_a_stream_never_shows_its_start(stock):
    model = stock[0]
    whole = max(model.generate(SOURCES, max_new_tokens=12), key=lambda text: len(set(text.split())))
    source = SOURCES[model.generate(SOURCES, max_new_tokens=12).index(whole)]
    stop = " ".join(whole.split()[2:4])
    expected = whole.partition(stop)[0]
    text = model.generate([source] * 2, stop=["never", stop], max_new_tokens=12)[0]
    assert (text, text.finish_reason) == (expected, "stop") and text.passes < whole.passes
    assert len(text.logprobs) == len(text.tokens) < len(whole.tokens)
    updates = list(model.stream(source, stop=stop, max_new_tokens=12))
    assert updates[-1] == expected and all(expected.startswith(x.settled) for x in updates)


def test_with_no_length_of_its_own_a_model_writes_on_until_it_ends_or_is_full(stock):
    model = stock[0]
    texts = model.generate(SOURCES)
    full = [text for text in texts if text.finish_reason == "length"]
    assert full and all(len(text.tokens) > 40 for text in full)
    assert {text.finish_reason for text in texts} <= {"end", "length"}


def test_what_does_not_fit_is_refused_with_the_figures_and_marked_in_a_file(stock, tmp_path):
    model = stock[0]
    for source, options, message in [
        ("w1 " * 60, {}, "has 65 tokens, and the model reads at most 48"),
        ("w1 " * 30, {"max_new_tokens": 40}, "After 35 given tokens .* 29 new ones, and not 40"),
        ("w1 " * 5, {"max_length": 5}, "max_length=5 counts the source, which has 10 tokens"),
    ]:
        with pytest.raises(UserError, match=message):
            model.generate(source, **options)
    rows = [{"messages": CHAT}, {"source": "w1 " * 60}, {"source": "w2"}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = [f"--input={tmp_path}/in.jsonl", f"--output={tmp_path}/out.jsonl", "--max_new_tokens=8"]
    assert main(["--mode=generate", f"--model={model.loaded.folder}", *flags]) == 0
    first, refused, last = read_lines(tmp_path / "out.jsonl")
    assert (refused["prediction"], refused["finish_reason"]) == ("", "too_long")
    assert [first["prediction"], last["prediction"]] == model.generate(
        [CHAT, "w2"], max_new_tokens=8
    )


def test_an_evaluation_goes_on_past_a_chat_that_is_too_long(stock, tmp_path):
    rows = write_pairs(tmp_path / "rows.jsonl", [("w1 " * 60, "w2"), ("w2", "w3")])
    flags = [f"--model={stock[0].loaded.folder}", f"--input={rows}", "--max_new_tokens=8"]
    assert main(["--mode=eval", *flags, f"--output={tmp_path}/out"]) == 0
    assert read_lines(tmp_path / "out/predictions.jsonl")[0]["finish_reason"] == "too_long"
    assert json.loads((tmp_path / "out/results.json").read_text())["examples"] == 2


def test_draws_are_fresh_unless_a_seed_is_given_or_they_are_scored(stock, monkeypatch):
    monkeypatch.setattr(loaded_model, "fresh_seed", fresh_seed)
    model, options = stock[0], {"temperature": 2.0, "max_new_tokens": 8}
    assert model.generate(SOURCES, **options) != model.generate(SOURCES, **options)
    assert model.generate(SOURCES, seed=1, **options) == model.generate(SOURCES, seed=1, **options)
    assert model.loaded.configure(options=options).seed == model.settings.seed


def test_arguments_are_read_as_people_mean_them_or_plainly_refused(stock):
    model = stock[0]
    assert model.loaded.configure(options={"temperature": 0, "top_p": 0.9}).sampler.greedy
    for arguments, message in [
        ({"max_tokens": 3}, r"Did you mean max_new_tokens\?$"),
        ({"lazy": "no"}, "lazy must be true or false"),
        ({"prefix": 3}, "prefix must be a string"),
        ({"stop": 3}, "stop must be a string"),
        ({"stop": [""]}, "of 1 to 1,000 characters"),
        ({"texts": "a" * 2_100_000}, "at most 2,000,000"),
        ({"texts": {"source": "a" * 2_100_000}}, "at most 2,000,000"),
    ]:
        with pytest.raises(UserError, match=message):
            model.generate(**{"texts": "w1"} | arguments)


def test_a_stock_model_keeps_its_files_type_on_an_accelerator_unless_asked(stock, monkeypatch):
    model = stock[0]
    asked = jaxdiff.load(model.loaded.folder, dtype="bfloat16")
    monkeypatch.setattr("jaxdiff.distributed.sharding.on_cpu", lambda mesh=None: False)
    assert [x.loaded.model_spec.runtime.dtype for x in (model, asked)] == ["float32", "bfloat16"]
