"""Pairs that are made from clean text."""

import json
import random
from collections import Counter

import pytest
from helpers import rows_of, tiny_config

import jaxdiff
from jaxdiff import research
from jaxdiff.configs import edit
from jaxdiff.data import damage
from jaxdiff.data.examples import Reading, read_rows
from jaxdiff.errors import UserError
from jaxdiff.training import loop
from jaxdiff.training.run_settings import settle


@pytest.mark.parametrize(
    ("name", "word", "outcomes"),
    [
        ("capitals", "NASA's", {"nasa's"}),
        ("marks", "don't.", {"dont.", "don't"}),
        ("marks", "3.5", {"3.5"}),
        ("doubled", "the", {"the the"}),
        ("dropped", "the", {""}),
        ("confused", "(Their", {"(There", "(They're"}),
        ("slips", "1969,", {"1969,"}),
    ],
)
def test_each_kind_spoils_a_word_in_its_own_way(name, word, outcomes):
    assert {damage.DAMAGES[name](word, random.Random(n)) for n in range(30)} == outcomes


def test_a_slip_is_a_letter_wrong_dropped_added_or_swapped():
    def kind(typed):
        if len(typed) != 4:
            longer, shorter = sorted([typed, "word"], key=len, reverse=True)
            assert any(longer[:i] + longer[i + 1 :] == shorter for i in range(5))
            return len(typed)
        wrong = sum(a != b for a, b in zip(typed, "word", strict=True))
        assert wrong == 1 or typed in ("owrd", "wrod", "wodr")
        return wrong

    assert {kind(damage.slip("word", random.Random(n))) for n in range(300)} == {1, 2, 3, 5}


def test_the_mix_gives_each_word_its_chance_and_leaves_the_spaces():
    texts = [damage.damaged("capitals=0.2", " A\tA  A\n", str(seed)) for seed in range(3000)]
    assert {text.upper() for text in texts} == {" A\tA  A\n"}
    assert Counter("".join(texts))["a"] / 9000 == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(
    ("mix", "cause"),
    [("slips", "NAME=CHANCE"), ("slops=0.1", "the kinds are"), ("slips=nan", "from 0 to 0.5")],
)
def test_a_wrong_mix_is_refused(mix, cause):
    with pytest.raises(UserError, match=cause):
        settle(edit.get_config("small"), None, {"data.damage": mix}, needs_data=False)


@pytest.mark.parametrize(
    ("name", "content", "is_damaged"),
    [
        ("a.txt", "A B C D E F G H\n", True),
        ("a.csv", "id,target\n1,A B C D E F G H\n", True),
        ("a.jsonl", '{"source": "A B C D E F G H", "target": "A B C D E F G H"}\n', False),
    ],
)
def test_only_a_row_without_a_source_gets_a_damaged_one(name, content, is_damaged, tmp_path):
    (tmp_path / name).write_text(content)
    reading = Reading("source", "target", damage="capitals=0.5")
    [row] = read_rows(str(tmp_path / name), reading)
    assert row.source.upper() == row.references[0] == "A B C D E F G H"
    assert (row.source != row.references[0]) == is_damaged
    if name != "a.csv":
        [to_edit] = read_rows(str(tmp_path / name), reading._replace(target=""))
        assert to_edit.source == "A B C D E F G H"


@pytest.mark.parametrize(("name", "batch_size"), [("a.txt", 32), ("a.jsonl", 4)])
def test_the_preset_takes_its_damage_and_batch_size_from_the_rows(name, batch_size, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"w{n}" + " a" * 9 + "\n" for n in range(40)))
    pairs = [{"source": f"w{n}", "target": "a " * 100} for n in range(40)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    changes = {
        "data.train": str(tmp_path / name),
        "data.tokenizer": "words",
        "model.pretrained": "",
    }
    changes |= {"model.layers": 1, "model.width": 8, "model.heads": 1, "sample.threshold": 0.3}
    settings, _ = settle(edit.get_config("small"), tmp_path / "run", changes)
    assert settings.data.damage == (damage.DEFAULT_MIX if name == "a.txt" else "")
    assert (settings.data.source, settings.train.batch_size) == ("{source}", batch_size)
    assert not settings.eval.tune_threshold, "The user's own threshold stays."


def test_clean_texts_train_a_corrector_on_new_faults_at_each_step(tmp_path, monkeypatch):
    monkeypatch.setitem(damage.DAMAGES, "bare", None)
    research.register_damage("bare")(lambda word, rng: word.strip("!"))
    rng = random.Random(0)
    texts = [" ".join(rng.choices(["Red", "blue", "gray!"], k=5)) for _ in range(200)]
    changes = {"data__damage": "capitals=0.3,bare=0.3", "data__tokenizer": "bpe"}
    changes |= {"data__max_target_len": 16, "data__max_source_len": 16, "train__steps": 50}
    changes |= {"method__table_size": 2, "method__reads_source": False, "method__scored_tokens": 1}
    changes |= {"method__start_probability": 1.0, "eval__tune_threshold": True}
    config = tiny_config("edit", "", **changes)
    config.sample.update(sampler="confidence", greedy=True, steps=1)
    runs = []
    run_steps = loop.run_steps
    monkeypatch.setattr(loop, "run_steps", lambda *x: (runs.append(x[0]), run_steps(*x)))
    model = jaxdiff.fit(config, tmp_path / "run", train=texts)
    assert model.results["edit_f05"] > 95

    batcher = runs[0].batcher
    assert rows_of(batcher(3).source) == rows_of(batcher(3).source)
    assert len({tuple(batcher.source(step, 0)) for step in range(30)}) > 1
    model.export(tmp_path / "export")
    exported = jaxdiff.load(tmp_path / "export")
    assert exported.loaded.settings.sample.threshold == model.results["sample"]["threshold"] > 0.5
    assert exported.loaded.metadata.task.lexicon == model.loaded.metadata.task.lexicon
    table = json.loads((tmp_path / "export/jaxdiff.json").read_text())["edit_table"]
    assert model.tokenizer.decode_continuation(table[0]) == "!"
