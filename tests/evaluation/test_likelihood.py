"""`score`, `--mode=score` and the harness, against PyTorch. test_exact.py checks the bounds."""

import json

import lm_eval
import numpy as np
import pytest
import stock_models
import torch
from helpers import PAIRS, read_lines, tiny_config, write_pairs
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager
from servers import serving
from stock_models import SOURCES, prompt_of, save_language_model

import jaxdiff
from jaxdiff.harness import JaxdiffLM
from jaxdiff.main import main

TARGETS = [*SOURCES[:0:-1], ""]


def torch_nll(peer, prompt, ids):
    labels = torch.tensor([ids])
    with torch.no_grad():
        if peer.config.is_encoder_decoder:
            return peer(prompt, labels=labels).loss.item() * len(ids)
        ignored = torch.cat([torch.full_like(prompt, -100), labels], dim=1)
        return peer(torch.cat([prompt, labels], dim=1), labels=ignored).loss.item() * len(ids)


@pytest.mark.parametrize(("kind", "chat"), [("llama", True), ("llama", False), ("t5", False)])
def test_arm_gives_pytorchs_log_likelihood(kind, chat, tmp_path):
    peer, tokenizer = save_language_model(tmp_path, kind, chat=chat)
    model = jaxdiff.load(tmp_path)
    cases = [(model.score(TARGETS, SOURCES), [prompt_of(tokenizer, text) for text in SOURCES])]
    if kind == "llama":
        cases.append((model.score(TARGETS), [torch.tensor([[0]])] * len(TARGETS)))
    for scores, prompts in cases:
        for score, prompt, target in zip(scores, prompts, TARGETS, strict=True):
            ids = [*tokenizer.encode(target, add_special_tokens=False), tokenizer.eos_token_id]
            assert score[1:] == (len(ids), 0, True)
            assert abs(score.nll - torch_nll(peer, prompt, ids)) < 1e-3 * len(ids)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = write_pairs(folder / "pairs.jsonl")

    def train(method, **changes):
        return jaxdiff.fit(tiny_config(method, data, **changes), folder / f"{method}{len(changes)}")

    return train


@pytest.mark.parametrize("method", ["mdm", "dilm_s", "dilm_m"])
def test_a_bound_depends_on_the_seed_and_not_on_the_batch(method, trained):
    model = trained(method, data__max_target_len=40)
    sources = [source for source, _ in PAIRS[:4]] + ["red " * 20]
    targets = [target for _, target in PAIRS[:4]] + ["blue " * 30]
    together = model.score(targets, sources, draws=4)
    apart = model.score(targets[3::-1], sources[3::-1], draws=4, batch_size=1)
    np.testing.assert_allclose(apart[::-1], together[:4], rtol=1e-3)
    assert not any(score.exact for score in together)
    assert model.score(targets, sources, draws=4, seed=1) != together
    assert "upper bound" in model.results["scorers"]["perplexity_bound"]


def test_what_cannot_be_scored_is_refused(trained):
    with pytest.raises(jaxdiff.UserError, match="ilm has no likelihood"):
        trained("ilm").score(["red"], ["red"])
    model = trained("arm")
    for arguments, options, message in [
        ((["red"],), {}, "needs sources"),
        (("red", ["red"] * 2), {}, "1 targets but 2 sources"),
        ((["red"] * 2, ["red"]), {}, "2 targets but 1 sources"),
        (([None], ["red"]), {}, "Target 1: .* a string or a mapping, not a NoneType"),
        (([("red", "RED")], ["red"]), {}, "Target 1: beside sources.* not a tuple"),
        (([None],), {}, "Target 1: it is neither a string, a pair nor a mapping"),
        ((["red", "red " * 7], ["red"] * 2), {}, "Target 2 has 7 tokens, and there is room for 6"),
        ((["red"], ["red"]), {"draws": 3}, "even"),
    ]:
        with pytest.raises(jaxdiff.UserError, match=message):
            model.score(*arguments, **options)
    assert model.score([], []) == []


def test_the_command_scores_pairs_and_plain_text(tmp_path):
    stock_models.save(tmp_path / "base", "gpt2")
    model = jaxdiff.load(tmp_path / "base")
    write_pairs(tmp_path / "pairs.jsonl", list(zip(SOURCES[:3], TARGETS, strict=False)))
    (tmp_path / "text.txt").write_text("\n".join(TARGETS[:3]))
    for name, sources in (("pairs.jsonl", SOURCES[:3]), ("text.txt", None)):
        output = tmp_path / f"{name}.scores.jsonl"
        flags = [f"--model={tmp_path}/base", f"--input={tmp_path / name}", f"--output={output}"]
        assert main(["--mode=score", *flags]) == 0
        expected = [score.nll for score in model.score(TARGETS[:3], sources)]
        assert [row["nll"] for row in read_lines(output)] == pytest.approx(expected)
        assert [row["line"] for row in read_lines(output)] == [1, 2, 3]


def requests(kind, arguments):
    return [Instance(kind, {}, each, number) for number, each in enumerate(arguments)]


def test_the_harness_gets_what_its_own_hf_model_gives(tmp_path):
    peer, tokenizer = save_language_model(tmp_path / "base", "llama", chat=True)
    tokenizer.pad_token = tokenizer.eos_token
    theirs = HFLM(peer, tokenizer=tokenizer)
    ours = JaxdiffLM(tmp_path / "base")
    pairs = [(source, f" {target}") for source, target in zip(SOURCES, TARGETS[:-1], strict=False)]
    pairs += [("w1 w2 " * 50, " w3"), ("w1 ", "w2"), *(("w1", f" w{n}") for n in range(13))]
    asked = requests("loglikelihood", pairs)
    np.testing.assert_allclose(ours.loglikelihood(asked), theirs.loglikelihood(asked), atol=1e-3)

    asked = requests("loglikelihood_rolling", [("w1 w2 w5",), (" ".join(SOURCES * 3),)])
    expected = theirs.loglikelihood_rolling(asked)
    np.testing.assert_allclose(ours.loglikelihood_rolling(asked), expected, rtol=1e-4)


def responses(model, tmp_path, chat=False, writes=True):
    """Runs a task of each of the harness's types."""
    rows = [{"text": source, "choices": ["w1 w2", "w3"], "label": 1} for source in SOURCES[:4]]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {"dataset_path": "json", "test_split": "test", "doc_to_text": "text"}
    common |= {"dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    # One candidate makes a draw certain, unless these settings are dropped or turn greedy off.
    drawn = {
        "do_sample": True,
        "temperature": 5.0,
        "top_k": 1,
        "max_new_tokens": 6,
        "until": ["w2"],
    }
    by_type = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "label"},
        "loglikelihood": {"doc_to_target": " w4 w5"},
        "loglikelihood_rolling": {"doc_to_target": "text"},
        "generate_until": {"doc_to_target": "w1", "generation_kwargs": drawn},
    }
    if not writes:
        del by_type["generate_until"]
    tasks = [common | own | {"task": name, "output_type": name} for name, own in by_type.items()]
    manager = TaskManager(include_defaults=False)
    options = {"task_manager": manager, "apply_chat_template": chat, "bootstrap_iters": 0}
    samples = lm_eval.simple_evaluate(model, tasks=tasks, **options)["samples"]
    return {name: [sample["resps"] for sample in samples[name]] for name in by_type}


def assert_same_responses(ours, theirs):
    assert ours.pop("generate_until", None) == theirs.pop("generate_until", None)
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, atol=1e-3)


@pytest.mark.parametrize(("kind", "chat"), [("llama", False), ("llama", True), ("t5", False)])
def test_a_task_of_each_type_has_the_responses_of_the_hf_model(kind, chat, tmp_path):
    peer, tokenizer = save_language_model(tmp_path / "base", kind, chat=kind == "llama")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    writes = kind != "t5"  # whose `hf` model adds the context's length to the limit
    assert_same_responses(
        responses(JaxdiffLM(tmp_path / "base", window=2), tmp_path, chat, writes),
        responses(HFLM(peer, tokenizer=tokenizer), tmp_path, chat, writes),
    )


def test_local_completions_has_the_responses_of_the_hf_model_through_the_server(tmp_path):
    base = tmp_path / "base"
    peer, tokenizer = save_language_model(base, "llama", chat=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with serving(jaxdiff.load(base)) as server:
        client = LocalCompletionsAPI(
            base_url=f"{server.url}/v1/completions",
            model="tiny",
            tokenizer=str(base),
            tokenizer_backend="huggingface",
            add_bos_token=True,  # as `hf` does for this tokenizer
        )
        ours = responses(client, tmp_path)
    # `hf` decodes the new tokens alone, which loses their first space.
    ours["generate_until"] = [[[x.removeprefix(" ")]] for [[x]] in ours["generate_until"]]
    assert_same_responses(ours, responses(HFLM(peer, tokenizer=tokenizer), tmp_path))


def test_a_task_may_draw_and_options_of_the_model_leave_greedy_on(tmp_path):
    stock_models.save(tmp_path, "gpt2", do_sample=True)
    model = JaxdiffLM(tmp_path, window=2)
    for settings, count in [({}, 1), ({"do_sample": True, "temperature": 5.0}, 4)]:
        asked = requests("generate_until", [("w1", settings | {"max_gen_toks": 6})] * 4)
        assert len(set(model.generate_until(asked))) == count


def test_a_continuation_that_merges_with_its_context_is_not_certain(tmp_path):
    stock_models.save(tmp_path, "gpt2")
    asked = requests("loglikelihood", [("w2 w1", "2"), ("w2", " w12")])
    merged, apart = JaxdiffLM(tmp_path).loglikelihood(asked)
    assert merged == apart and merged[0] < 0


def test_a_stock_decoder_goes_on_from_a_tasks_context_up_to_a_stop_string(tmp_path):
    peer = stock_models.save(tmp_path, "gpt2")
    whole = stock_models.generate(peer, tmp_path, max_new_tokens=6)
    asked = requests("generate_until", [(x, {"until": ["w2"], "max_gen_toks": 6}) for x in SOURCES])
    found = [text.strip() for text in JaxdiffLM(tmp_path).generate_until(asked)]
    assert found == [text.partition("w2")[0].strip() for text in whole] != whole


@pytest.mark.parametrize("changes", [{}, {"data__source": "", "eval__judge": ""}])
def test_a_task_runs_on_a_diffusion_model(changes, trained, tmp_path):
    model = trained("mdm", train__steps=200, train__checkpoint_every=200, **changes)
    rows = [
        {"text": "" if changes else source, "choices": ["red " * 6, target], "label": 1}
        for source, target in PAIRS[:8]
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {"task": "reversal", "output_type": "multiple_choice", "test_split": "test"}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
    task |= {"dataset_path": "json"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(JaxdiffLM(model), tasks=[task], task_manager=manager)
    assert results["results"]["reversal"]["acc,none"] == 1
