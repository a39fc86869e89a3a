"""Models that `transformers` saved, opened as they are."""

import functools
import json
import re
import shutil

import jax
import pytest
import stock_models
import transformers
from helpers import read_lines
from stock_models import SOURCES

import jaxdiff
from jaxdiff.inference import programs
from jaxdiff.main import main
from jaxdiff.ops import cpu
from jaxdiff.types import Panels

SUMMARISER = {"forced_bos_token_id": 0, "min_length": 6, "max_length": 12}
SUMMARISER |= {"no_repeat_ngram_size": 2}
BEAMS = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True}


@pytest.mark.parametrize(
    ("kind", "generation"),
    [
        ("bart", SUMMARISER),
        ("bart", SUMMARISER | BEAMS),
        ("bart", SUMMARISER | BEAMS | {"early_stopping": "never"}),
        ("bart", {"forced_eos_token_id": None, "max_new_tokens": 9}),
        ("gpt2", {"max_new_tokens": 12}),
        ("gpt2", {"min_length": 8, "max_length": 14, "no_repeat_ngram_size": 2}),
    ],
)
def test_its_generation_config_gives_the_text_of_transformers(tmp_path, kind, generation):
    peer = stock_models.save(tmp_path, kind, **generation)
    expected = stock_models.generate(peer, tmp_path)
    assert len(set(expected)) > 3
    model = jaxdiff.load(tmp_path)
    assert model.settings.sample.sampler == ("beam" if "num_beams" in generation else "verified")
    assert model.generate(SOURCES) == expected


def test_one_beam_is_verified_and_an_export_keeps_the_rules(tmp_path):
    folder = tmp_path / "stock"
    peer = stock_models.save(folder, "bart", **SUMMARISER | BEAMS)
    expected = stock_models.generate(peer, folder, num_beams=1)
    (tmp_path / "sources.txt").write_text("\n".join(SOURCES))
    flags = [f"--input={tmp_path}/sources.txt", f"--output={tmp_path}/out.jsonl", "--beams=1"]
    assert main(["--mode=generate", f"--model={folder}", *flags]) == 0
    rows = read_lines(tmp_path / "out.jsonl")
    assert [row["prediction"] for row in rows] == expected
    assert sum(row["passes"] for row in rows) < sum(len(text.split()) + 1 for text in expected)

    model = jaxdiff.load(folder)
    model.export(tmp_path / "export")
    assert jaxdiff.load(tmp_path / "export").generate(SOURCES, beams=1) == expected
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "export")
    assert stock_models.generate(exported, folder) == stock_models.generate(peer, folder)


def test_int8_is_near_float32_and_verified_keeps_its_text_at_any_batch_size(tmp_path):
    stock_models.save(tmp_path, "bart", **SUMMARISER)
    model = jaxdiff.load(tmp_path)
    texts = model.generate(SOURCES, quantize="int8", sampler="plain")
    assert model.generate(SOURCES, quantize="int8", batch_size=1) == texts
    same = sum(x == y for x, y in zip(texts, model.generate(SOURCES), strict=True))
    assert same >= len(SOURCES) // 2


def test_16_bit_weights_are_packed_in_16_bits_though_a_token_is_added(tmp_path):
    stock_models.save(tmp_path, "gpt2").bfloat16().save_pretrained(tmp_path)
    loaded = jaxdiff.load(tmp_path).loaded
    packed = [x for x in loaded.packed().values() if isinstance(x, Panels)]
    assert loaded.metadata.task.added_tokens
    assert {x.dtype for x in packed} == {"bfloat16"}
    assert loaded.packed()["wte.embedding"].outputs == len(loaded.params["wte.embedding"])


def test_in_int8_distilgpt2_keeps_a_pattern():
    model = jaxdiff.load("distilbert/distilgpt2")
    text = model.generate("red green blue " * 3 + "red", quantize="int8", max_new_tokens=8)
    assert text == " green blue red green blue red green blue"


def test_without_kernels_the_text_is_the_same_and_that_is_said_once(
    tmp_path, monkeypatch, warnings
):
    expected = stock_models.generate(stock_models.save(tmp_path, "bart", **SUMMARISER), tmp_path)
    monkeypatch.setattr(cpu, "LIBRARY", "_never_built")
    monkeypatch.setattr(cpu, "library", functools.cache(cpu.library.__wrapped__))
    model = jaxdiff.load(tmp_path)
    assert model.generate(SOURCES) == model.generate(SOURCES) == expected
    assert sum("plain path" in message for message in warnings) == 1


@pytest.mark.parametrize("kind", ["bart", "gpt2"])
def test_no_pass_copies_a_cache(tmp_path, monkeypatch, kind):
    copied = []

    def advance(*arguments, compiled=programs.advance):
        [cache, *_] = jax.tree.leaves(arguments[3].state.cache)
        shape = ",".join(map(str, cache.shape[1:]))
        text = compiled.lower(*arguments).compile().as_text()
        assert f"f32[{shape}]" in text
        copied.extend(re.findall(rf"f32\[{shape}\]\S* copy\(", text[: text.index("\nENTRY")]))
        return compiled(*arguments)

    monkeypatch.setattr(programs, "advance", advance)
    stock_models.save(tmp_path, kind, max_new_tokens=9)
    jaxdiff.load(tmp_path).generate(SOURCES[:2])
    assert copied == []


def test_open_weights_outlive_their_folder_but_are_not_read_once_written_over(tmp_path):
    folder = tmp_path / "model"
    expected = stock_models.generate(stock_models.save(folder, "bart", **SUMMARISER), folder)
    shutil.copytree(folder, tmp_path / "copy")
    deleted, overwritten = jaxdiff.load(folder), jaxdiff.load(tmp_path / "copy")
    shutil.rmtree(folder)
    assert deleted.generate(SOURCES) == expected
    (tmp_path / "copy/model.safetensors").write_bytes(b"")
    with pytest.raises(jaxdiff.UserError, match="written over"):
        overwritten.generate(SOURCES)


def test_a_prompt_that_is_too_long_keeps_its_end_and_a_model_that_samples_can_be_greedy(tmp_path):
    peer = stock_models.save(tmp_path, "gpt2", max_new_tokens=12, do_sample=True, temperature=0.7)
    words = " ".join(SOURCES).split()
    expected = stock_models.generate(
        peer, tmp_path, [" ".join(words[-24:])], do_sample=False, max_new_tokens=8
    )
    assert jaxdiff.load(tmp_path).generate([" ".join(words)], greedy=True) == expected != [""]


@pytest.mark.parametrize(
    "setting",
    [
        {"typical_p": 0.5, "do_sample": True},
        {"bad_words_ids": [[5]]},
        {"eos_token_id": [4, 5]},
        {"forced_bos_token_id": 99},
    ],
)
def test_a_setting_that_is_not_supported_is_refused(tmp_path, setting):
    stock_models.save(tmp_path, "bart")
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    with pytest.raises(jaxdiff.UserError, match=next(iter(setting))):
        jaxdiff.load(tmp_path)


def test_a_setting_that_changes_nothing_is_no_obstacle(tmp_path):
    stock_models.save(tmp_path, "bart")
    path = tmp_path / "generation_config.json"
    plain = jaxdiff.load(tmp_path).settings
    idle = {"cache_implementation": "static", "typical_p": 0.5, "diversity_penalty": 1.0}
    path.write_text(json.dumps(json.loads(path.read_text()) | idle))
    assert jaxdiff.load(tmp_path).settings == plain
