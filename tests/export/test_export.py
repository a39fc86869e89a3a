"""Exports in stock transformers, and on a stand-in for the Hub."""

import dataclasses
import importlib.metadata
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
import transformers
from helpers import PAIRS, config_file, tiny_settings, tokens_of, write_pairs
from local_hub import LocalHub

import jaxdiff
from jaxdiff.evaluation import fluency
from jaxdiff.evaluation.bootstrap import as_results
from jaxdiff.main import main
from jaxdiff.ops import vocabulary_head
from jaxdiff.training import initialization
from jaxdiff.training.loop import train
from jaxdiff.training.run_settings import settle
from jaxdiff.utils import token_rows

SOURCES = [
    "red red",
    "blue <pad> green </s>",
    "black blue black blue",
    *(source for source, _ in PAIRS[::5]),
]
BART = {
    "model__network": "bart",
    "model__neighbour_embeddings": False,
    "model__source_positions": False,
}
RUNS = {
    "ctc": ("two_step", {}),
    "bidirectional": (
        "two_step",
        {
            "model__causal_decoder": False,
            "method__objective": "cross_entropy",
            "method__shifted": True,
        },
    ),
    "mdm": ("mdm", {"sample__greedy": True}),
    "verified": (
        "two_step",
        {"method__objective": "cross_entropy", "method__shifted": True, "method__draft_masks": 2},
    ),
    "arm": ("arm", {"sample__greedy": True}),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name, (method, changes) in RUNS.items():
        steps = (
            20 if name in ("ctc", "arm", "verified") else 0
        )  # The others are compared at random weights.
        config = tiny_settings(
            method, write_pairs(folder / "pairs.jsonl"), train__steps=steps, **BART, **changes
        )
        if name == "ctc":  # The one whose scores are looked at.
            assert (
                main([config_file(folder / "config.py", config), f"--workdir={folder}/runs/{name}"])
                == 0
            )
        else:
            train(config, folder / "runs" / name)
        assert (
            main(["--mode=export", f"--model={folder}/runs/{name}", f"--output={folder}/{name}"])
            == 0
        )
    return folder


def in_pytorch(folder, trust=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        folder, trust_remote_code=trust, output_loading_info=True
    )
    assert not any(report.values())
    return model, tokenizer, tokenizer(SOURCES, padding=True, return_tensors="pt")


def pytorch_texts(folder, trust, **options):
    model, tokenizer, inputs = in_pytorch(folder, trust)
    return tokenizer.batch_decode(model.generate(**inputs, **options), skip_special_tokens=True)


@pytest.mark.parametrize("name", ["ctc", "bidirectional"])
def test_pytorch_gives_the_same_logits_in_either_decoder_mode(root, name):
    (peer, _, inputs), model = in_pytorch(root / name), jaxdiff.load(root / "runs" / name)
    vocabulary, ids = (
        model.tokenizer.vocabulary,
        np.random.default_rng(0).integers(12, size=(len(SOURCES), 8)),
    )
    source = tokens_of(
        [[vocabulary.bos, *row, vocabulary.eos] for row in model.tokenizer.encode(SOURCES)], 16
    )

    @jax.jit
    def logits(params):
        net = model.loaded.model_spec.network(params)
        return vocabulary_head.logits(
            net.decode(net.encode(source), token_rows.whole(ids)), net.head()
        )

    expected = peer(**inputs, decoder_input_ids=torch.tensor(ids)).logits.detach()
    np.testing.assert_allclose(logits(model.params), expected, atol=1e-4)


@pytest.mark.parametrize("flags", [[], ["--beams=3"]])
def test_stock_generate_gives_the_text_of_arm(root, flags, tmp_path):
    assert main(["--mode=export", f"--model={root}/runs/arm", f"--output={tmp_path}", *flags]) == 0
    model = jaxdiff.load(tmp_path)
    assert model.settings.sample.beams == (3 if flags else 1)
    assert pytorch_texts(tmp_path, trust=False) == model.generate(SOURCES)
    assert len(set(model.generate(SOURCES))) > 3


def shaken(model, scale):
    rng = np.random.default_rng(0)
    noise = {
        key: rng.normal(0, scale, x.shape).astype(np.float32) for key, x in model.params.items()
    }
    params = {key: x + noise[key] for key, x in model.params.items()}
    return jaxdiff.Model(dataclasses.replace(model.loaded, weights=params))


@pytest.mark.parametrize("name", ["ctc", "bidirectional", "mdm"])
def test_a_diffusion_export_runs_its_own_sampler_or_none(root, name, tmp_path):
    # A trained model writes much the same under any masks, so the weights are shaken until they
    # matter.
    model = shaken(jaxdiff.load(root / name), 0.2)
    weights = model.loaded.weights
    weights["final_logits_bias"] = weights["final_logits_bias"].at[0].set(-1e4)  # the unknown word
    model.export(tmp_path)
    with pytest.raises(ValueError, match="decoder_start_token_id"):
        pytorch_texts(tmp_path, trust=False)
    expected = [model.generate(SOURCES, seed=seed) for seed in (0, 5)]
    assert expected[0] != expected[1]
    assert [pytorch_texts(tmp_path, True), pytorch_texts(tmp_path, True, seed=5)] == expected
    assert (
        pytorch_texts(tmp_path, False, custom_generate=str(tmp_path), trust_remote_code=True)
        == expected[0]
    )
    few_steps = [{"sampler": "confidence", "steps": 4, "threshold": 0.9, "candidates": 3}]
    for options in [
        *few_steps,
        *(
            [{"sampler": "confidence", "patience": 2, "lookahead": 2}]
            if name == "bidirectional"
            else []
        ),
    ]:
        assert (
            pytorch_texts(tmp_path, True, **options)
            == model.generate(SOURCES, **options)
            != expected[0]
        )
    with pytest.raises(ValueError, match="not num_beams"):
        pytorch_texts(tmp_path, True, num_beams=2)


def test_an_export_that_verifies_keeps_its_text_in_pytorch(root, tmp_path):
    flags = [f"--model={root}/runs/verified", f"--output={tmp_path}", "--sampler=verified"]
    assert main(["--mode=export", *flags]) == 0
    model = jaxdiff.load(tmp_path)
    assert pytorch_texts(tmp_path, True) == model.generate(SOURCES, drafts="lookup,own")
    assert len(set(model.generate(SOURCES))) > 3
    assert pytorch_texts(tmp_path, True, steps=3) == model.generate(SOURCES, steps=3)


def test_jacobi_writes_the_same_in_pytorch(root, tmp_path):
    model = shaken(jaxdiff.load(root / "verified"), 0.05)  # so that guesses are often nearly right
    model.export(tmp_path)
    cases = [{"tolerance": x, "steps": n, "lookahead": 2} for x, n in ((0.1, 9), (3, 9), (0.1, 1))]
    expected = [model.generate(SOURCES, **options) for options in cases]
    assert [pytorch_texts(tmp_path, True, **options) for options in cases] == expected
    assert expected[1] != expected[0] != expected[2]


def test_the_pytorch_sampler_refuses_a_transformers_that_would_make_its_decoder_causal(
    root, monkeypatch
):
    (causal, _, inputs), bidirectional = (
        in_pytorch(root / "ctc", True),
        in_pytorch(root / "bidirectional", True)[0],
    )
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "5.1.0")
    assert len(causal.generate(**inputs)) == len(SOURCES)
    with pytest.raises(ImportError, match="would run as a causal one"):
        bidirectional.generate(**inputs)


def test_the_pytorch_sampler_draws_tokens_too(root):
    greedy = pytorch_texts(root / "mdm", True)
    assert pytorch_texts(root / "mdm", True, greedy=False, temperature=3.0) != greedy
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-5}):
        assert pytorch_texts(root / "mdm", True, greedy=False, **narrow) == greedy
    drawn = [
        pytorch_texts(root / "bidirectional", True, sampler="confidence", greedy=False, seed=n)
        for n in (0, 0, 1)
    ]
    assert drawn[0] == drawn[1] != drawn[2]


def test_the_card_has_the_scores_and_no_file_names_a_local_path(root):
    results, card = (
        json.loads((root / "runs/ctc/results.json").read_text()),
        (root / "ctc/README.md").read_text(),
    )
    assert all(
        text in card
        for text in (f"{results['rougeL']:.2f}", "Two-step mask", 'method.objective = "ctc"')
    )
    assert not any(
        str(root).encode() in path.read_bytes()
        for path in (root / "ctc").rglob("*")
        if path.is_file()
    )


def test_the_card_says_that_rows_were_held_out(root, tmp_path):
    model = jaxdiff.load(root / "ctc")
    model.results["data"] = "held out of /home/someone/pairs.csv"
    model.export(tmp_path)
    assert "data: held out of pairs.csv\n" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("judge", "shown"), [("/home/someone/judge", "judge"), ("someone/judge", "someone/judge")]
)
def test_the_scores_name_a_local_judge_without_its_path(root, tmp_path, judge, shown):
    model = jaxdiff.load(root / "ctc")
    model.results |= as_results(fluency.score([[1, 2]], [[3]], judge, lambda texts: [1.0]))
    model.export(tmp_path)
    assert f"nats a token under {shown}\n" in (tmp_path / "README.md").read_text()
    assert not any(
        "/home/" in (tmp_path / name).read_text() for name in ("README.md", "jaxdiff.json")
    )


def test_training_from_an_export_keeps_its_tokenizer_whatever_the_config_names(root, tmp_path):
    other = tiny_settings("arm", write_pairs(tmp_path / "other.jsonl", [("a b", "c")]))
    (tmp_path / "tokenizer.json").write_text(initialization.new_tokenizer(other).to_json())
    config = tiny_settings(
        "arm", other.data.train, model__pretrained=root / "arm", data__tokenizer=tmp_path, **BART
    )
    assert initialization.new_tokenizer(config).encode(SOURCES) == jaxdiff.load(
        root / "arm"
    ).tokenizer.encode(SOURCES)


def test_a_preset_takes_an_exports_shift_and_tokenizer(root, tmp_path):
    jaxdiff.load(root / "verified").export(tmp_path / "export")
    changes = {"model.pretrained": str(tmp_path / "export")}
    settings, _ = settle("configs/lm1b.py:two_step", tmp_path / "run", changes, needs_data=False)
    assert (settings.method.shifted, settings.data.tokenizer) == (True, str(tmp_path / "export"))


@pytest.mark.parametrize(
    ("name", "shifted", "count"), [("ctc", False, 0), ("ctc", True, 1), ("arm", True, 0)]
)
def test_training_from_an_export_warns_of_another_shift(root, warnings, name, shifted, count):
    changes = {"model__pretrained": root / name, "method__shifted": shifted}
    config = tiny_settings("two_step", str(root / "pairs.jsonl"), **changes)
    initialization.new_network_spec(config, initialization.new_tokenizer(config).vocabulary)
    assert ["trained with method.shifted=False" in message for message in warnings] == [
        True
    ] * count


def test_a_new_export_replaces_the_old_one_and_leaves_other_files(root, tmp_path):
    folder = shutil.copytree(root / "arm", tmp_path / "export")
    (folder / "notes.txt").write_text("mine")
    shutil.copytree(root / "ctc/custom_generate", folder / "custom_generate")
    jaxdiff.load(root / "arm").export(folder)
    assert ((folder / "notes.txt").read_text(), list(folder.rglob("*.py"))) == ("mine", [])
    assert (folder / "README.md").read_text() == (root / "arm/README.md").read_text()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-9], "is damaged"),
        (
            "jaxdiff.json",
            lambda data: data.replace(b'"format_version": ', b'"format_version": 9'),
            "Upgrade jaxdiff",
        ),
    ],
)
def test_a_damaged_or_newer_export_is_refused(root, tmp_path, name, damage, message):
    folder = shutil.copytree(root / "ctc", tmp_path / "export")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(jaxdiff.UserError, match=message):
        jaxdiff.load(folder)


def test_the_export_format_keeps_its_names(root):
    """These are on users' disks: a change here needs a new format version and a migration."""
    names = {
        "format_version",
        "network",
        "targets",
        "data_digest",
        "text_rules",
        "edit_table",
        "strips_source",
        "conventions",
        "cuts",
        "stock",
        "step",
        "settings",
        "results",
        "run",
        "card",
    }
    assert json.loads((root / "ctc/jaxdiff.json").read_text()).keys() == names


def test_a_pushed_model_loads_by_its_id(root, tmp_path):
    code = f"""
import json, pathlib, jaxdiff, pytest
pathlib.Path("out").mkdir()
pathlib.Path("out/secret.txt").write_text("not for the Hub")
for name, folder in (("ctc", "first"), ("arm", "out")):
    jaxdiff.load({str(root)!r} + "/" + name).export(folder, push_to_hub="someone/model")
print(json.dumps(jaxdiff.load("someone/model").generate({SOURCES!r})))
with pytest.raises(jaxdiff.UserError, match="could not be fetched"):
    jaxdiff.load("someone/other")
with pytest.raises(jaxdiff.UserError, match="The export is in out, but could not be pushed"):
    jaxdiff.load("out").export("out", push_to_hub="nobody/model")
"""
    with LocalHub("someone") as hub:
        hub.files["someone/model"] = {"phrases.json": b"[]"}  # as an earlier release pushed it
        environment = hub.environment(tmp_path / "home")
        output = subprocess.check_output(
            [sys.executable, "-c", code], cwd=tmp_path, env=environment
        )
    assert json.loads(output) == jaxdiff.load(root / "arm").generate(SOURCES)
    assert hub.private == {"someone/model": True}
    assert hub.files["someone/model"] == {
        path.name: path.read_bytes() for path in (root / "arm").iterdir()
    }
