"""A model's limits are its network's, and a target that was cut teaches no ending."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import pytest
import stock_models
import transformers
from helpers import PAIRS, WORDS, keys_for, tiny_config, tokens_of, write_pairs
from published_models import FAMILIES, FOLDER, opened
from servers import serving, untrained

import jaxdiff
from jaxdiff.config import defaults
from jaxdiff.errors import UserError
from jaxdiff.main import main
from jaxdiff.training.noised_copies import SharedEncoding
from jaxdiff.types import Batch

LONG = " ".join(WORDS * 6)
UPPER = [word.upper() for word in WORDS]


def tuned(folder, base, method="arm", pairs=PAIRS, **changes):
    """Returns `base` after a few steps on short rows."""
    config = defaults(method)
    config.model.update(pretrained=str(base), dropout=0.0, attention_dropout=0.0)
    config.data.update(max_source_len=16, max_target_len=8)
    config.train.update(steps=1, batch_size=4, length_buckets=1, learning_rate=1e-4)
    config.train.validation_examples = config.eval.replays = 0
    config.eval.max_examples = 1
    data = write_pairs(folder / "pairs.jsonl", pairs)
    changes = {key.replace("__", "."): x for key, x in changes.items()}
    return jaxdiff.fit(config, folder / "run", {"data.train": data, "data.eval": data} | changes)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    stock_models.save_language_model(folder / "base", "llama", [*WORDS, *UPPER])
    return tuned(folder, folder / "base", sample__greedy=True)


def test_a_tuned_published_model_keeps_its_bases_limits(tmp_path):
    data = write_pairs(tmp_path / "sums.jsonl", [(f"{n}+1?", str(n + 1)) for n in range(8)])
    changes = {"model.pretrained": FOLDER / "llada", "data.train": data, "data.eval": data}
    changes |= {"train.steps": 1, "eval.max_examples": 1, "train.validation_examples": 0}
    model = jaxdiff.fit("configs/custom.py:mdm,small", tmp_path / "run", changes)
    base = jaxdiff.load(FOLDER / "llada")
    assert model.settings.data.max_target_len < 32
    assert len(model.generate("3+4?", max_new_tokens=64, min_length=200, steps=2).tokens) == 64
    assert model.loaded.longest_source == base.loaded.longest_source > 140
    assert model.score("1" * 100, "1" * 100, draws=2).tokens == 101
    model.export(tmp_path / "export")
    exported = json.loads((tmp_path / "export/tokenizer_config.json").read_text())
    assert exported["model_max_length"] == base.loaded.metadata.task.stock.positions

    harness = pytest.importorskip("jaxdiff.harness")
    context = list(range(10, 160))
    scores = [
        harness.JaxdiffLM(model, draws=2)._bounds([(ids, [12])])
        for ids in (context, [30, *context[1:]])
    ]
    assert scores[0] != scores[1]


def test_a_tuned_decoder_reads_and_writes_up_to_its_positions(llama, tmp_path):
    assert not llama.generate(LONG).source_cut
    assert len(llama.generate("red", min_length=60).tokens) == 7
    text = llama.generate("red", min_length=60, max_new_tokens=41)  # One is the `<s>`.
    assert len(text.tokens) == 40
    assert llama.score(LONG, "red").tokens == 25
    with pytest.raises(UserError, match=r"max_new_tokens is 100, and may be 64 at most"):
        llama.generate("red", max_new_tokens=100)
    with pytest.raises(UserError, match=r"64 positions. After 2\d given tokens"):
        llama.generate(LONG, max_new_tokens=50)

    llama.export(tmp_path)
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path)("red", return_tensors="pt")
    written = peer.generate(**prompt, max_new_tokens=40, min_new_tokens=40)
    assert written[0, -40:].tolist() == list(text.tokens)


def test_the_server_clamps_to_the_positions_and_keeps_the_default_length(llama):
    with serving(llama) as server:

        def written(**body):
            _, reply = server.ask("/v1/completions", {"prompt": LONG, "ignore_eos": True} | body)
            return reply["usage"]["completion_tokens"], reply["usage"]["total_tokens"]

        assert written(max_tokens=21)[0] == 20
        assert written(max_tokens=None)[0] == 7
        assert written(max_tokens=4096)[1] in range(61, 65)
        assert written(max_new_tokens=4096)[1] in range(61, 65)


def test_t5_reads_a_source_whole_unless_it_is_asked_to_cut(tmp_path, capsys):
    stock_models.save_language_model(tmp_path / "base", "t5", [*WORDS, *UPPER])
    model = tuned(tmp_path, tmp_path / "base")
    assert len(model.loaded.encoder().sources([LONG])[0]) == 25
    (tmp_path / "in.txt").write_text(LONG)
    flags = ["--mode=generate", f"--model={tmp_path}/run", f"--input={tmp_path}/in.txt"]
    for limit, is_cut in ((20, True), (25, False)):
        output = tmp_path / f"{limit}.jsonl"
        main([*flags, f"--output={output}", f"--config.data.max_source_len={limit}"])
        assert json.loads(output.read_text())["source_cut"] == is_cut


def test_a_drafter_trained_on_short_rows_writes_its_bases_text(tmp_path):
    stock_models.save_language_model(tmp_path / "base", "llama", [*WORDS, *UPPER])
    data = write_pairs(tmp_path / "pairs.jsonl")
    changes = {"model.pretrained": tmp_path / "base", "data.train": data, "data.eval": data}
    changes |= {"data.max_source_len": 8, "data.max_target_len": 6, "train.steps": 1}
    changes |= {"eval.max_examples": 4, "eval.replays": 0}
    jaxdiff.fit("configs/drafter.py:small", tmp_path / "run", changes)
    text = jaxdiff.load(tmp_path / "base").generate(LONG, min_length=64)
    assert len(text.tokens) > 30
    drafting = jaxdiff.load(tmp_path / "base", drafter=tmp_path / "run")
    assert drafting.settings.method_name == "drafter"
    assert drafting.generate(LONG, min_length=64).tokens == text.tokens
    stock_models.save_language_model(tmp_path / "other", "qwen2", [*WORDS, *UPPER], rope_theta=9.0)
    with pytest.raises(UserError, match="drafts for another model"):
        jaxdiff.load(tmp_path / "other", drafter=tmp_path / "run")


@pytest.mark.parametrize("method", ["arm", "mdm"])
def test_a_run_starts_from_a_workdir(llama, tmp_path, method):
    model = tuned(tmp_path, llama.loaded.folder, method, train__learning_rate=1e-12)
    for name, before in llama.params.items():
        assert abs(model.params[name][: len(before)] - before).max() < 1e-6


def test_a_model_goes_on_where_its_targets_were_cut(tmp_path):
    pairs = [("red", "RED GREEN BLUE BLACK RED GREEN BLUE"), ("blue", "BLUE")] * 8
    data = write_pairs(tmp_path / "pairs.jsonl", pairs)
    config = tiny_config("arm", data, data__max_target_len=6, train__steps=80, sample__greedy=True)
    model = jaxdiff.fit(config, tmp_path / "run")
    assert model.generate("blue").finish_reason == "end"
    assert model.score("RED GREEN BLUE BLACK", "red").nll > 2
    with pytest.raises(UserError, match="is 9, and may be 6 at most: it learned no longer"):
        model.generate("red", max_new_tokens=9)


DRAFTS = {"method__objective": "cross_entropy", "method__shifted": True, "method__draft_masks": 2}


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("llada", {}),
        ("sdar", {}),
        ("mdm", {}),
        ("two_step", {}),
        ("two_step", {"method__objective": "cross_entropy"}),
        ("two_step", DRAFTS),
    ],
)
def test_only_a_whole_target_raises_the_end_tokens_chance(tmp_path, method, changes):
    model = opened(method) if method in FAMILIES else untrained(tmp_path, method, **changes)
    spec = model.loaded.model_spec
    task = dataclasses.replace(spec.task, room=6)
    whole = Batch(tokens_of([[5, 6]] * 16, 2), tokens_of([[7, 8, 7]] * 16, 6))

    @jax.jit
    @jax.grad
    def gradient(bias, is_cut):
        net = spec.network(model.params)
        head = dataclasses.replace(net.head(), bias=bias)
        biased = type("Biased", (SharedEncoding,), {"head": lambda _: head})(net, 1)
        batch = whole._replace(is_cut=jnp.full(16, is_cut))
        return spec.method.loss(task, biased, batch, keys_for(16), 0.5).total.sum()

    bias = jnp.zeros_like(spec.network(model.params).head().bias).at[task.vocabulary.eos].set(-30)
    assert gradient(bias, False)[task.vocabulary.eos] < -0.1
    assert gradient(bias, True)[task.vocabulary.eos] >= 0


def test_an_insertion_model_is_refused_targets_that_are_all_cut(tmp_path):
    data = write_pairs(tmp_path / "pairs.jsonl", [("red", LONG)] * 4)
    with pytest.raises(UserError, match=r"learns from whole targets only. 4 targets were cut"):
        jaxdiff.fit(tiny_config("dilm_m", data), tmp_path / "run")


@pytest.mark.parametrize(("kind", "chat"), [("t5", False), ("llama", True)])
def test_targets_that_the_tokenizer_cannot_spell_are_refused_by_name(kind, chat, tmp_path):
    stock_models.save_language_model(tmp_path / "base", kind, WORDS, chat)
    pairs = [(word, f"{{ {word} }}") for word in WORDS]
    with pytest.raises(UserError, match=r"cannot spell '[{}]', '[{}]', which"):
        tuned(tmp_path, tmp_path / "base", pairs=pairs)


@pytest.mark.parametrize(("source", "is_stripped"), [("red", True), (" red", False)])
def test_white_space_at_a_sources_ends_is_kept_if_training_had_any(tmp_path, source, is_stripped):
    data = write_pairs(tmp_path / "pairs.jsonl", [(source, "RED"), *PAIRS])
    config = tiny_config("arm", data, data__tokenizer="bpe", train__steps=1, eval__max_examples=1)
    spaced, bare = jaxdiff.fit(config, tmp_path / "run").loaded.encoder().sources([" red\n", "red"])
    assert (spaced == bare) == is_stripped
