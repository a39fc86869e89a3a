"""Drafts made of held-out text, and their scores."""

import json

import pytest
from helpers import config_file, read_lines, tiny_config

from jaxdiff.data.tokenizer import Tokenizer, learn_backend
from jaxdiff.evaluation import infilling
from jaxdiff.evaluation.bootstrap import Score
from jaxdiff.main import main

TEXT = "one two , three four five six seven eight nine ."
TOKENIZER = Tokenizer(learn_backend("words", [TEXT], 100))


def test_a_span_has_one_to_five_words_and_keywords_keep_their_order():
    items = [infilling.exercise(TOKENIZER, 20, number, TEXT) for number in range(200)]
    assert {len(item.words[item.span]) for item in items} == {1, 2, 3, 4, 5}
    for item in items:
        assert item.with_span(*item.words[item.span]) == TEXT
        assert len(item.keywords) == 4
        assert item.keywords == [x for x in TEXT.split() if x in item.keywords and x.isalpha()]


def test_a_text_is_cut_to_the_room_and_one_without_words_to_cut_is_left_out():
    assert infilling.exercise(TOKENIZER, 5, 0, TEXT).original == "one two , three"
    for text in ("one", ". ,", "one ___ two"):
        assert infilling.exercise(TOKENIZER, 20, 0, text) is None


def test_scores_of_known_outputs():
    item = infilling.Exercise(["a", "b", "c", "d"], slice(1, 3), ["b", "d"])

    def characters(texts):
        return Score("", sum(map(len, texts)))

    gaps = infilling.score_gaps([item] * 2, ["a b c d", "a x d"], characters)
    assert [score.value for score in gaps.values()] == [12, 14, 6, 1.5, 2, 50]
    texts = ["b, x d.", "d b", "bs d", "b The the d"]
    keywords = infilling.score_keywords([item] * 4, texts, characters)
    assert [score.value for score in keywords.values()] == [25, 50, 25, pytest.approx(2.75)]


def test_a_run_scores_infilling_and_replays_a_draft(tmp_path, capsys):
    (tmp_path / "text.txt").write_text(f"{TEXT}\n" * 16)
    config = tiny_config("dilm_m", str(tmp_path / "text.txt"), data__max_target_len=16)
    config.method.update(gap_slots=True, infill_probability=0.5)
    config.sample.sampler = "confidence"
    config.eval.update(infill=True, judge="", max_examples=3)
    run = tmp_path / "run"
    assert main([config_file(tmp_path / "config.py", config), f"--workdir={run}"]) == 0
    results = json.loads((run / "results.json").read_text())
    assert (results["examples"], results["keywords_kept"]) == (3, 100)
    rows = read_lines(run / "predictions.jsonl")
    assert [type(row.get("draft")) for row in rows] == [str, list, type(None)] * 3
    assert rows[0]["draft"] in (run / "report.html").read_text()

    (tmp_path / "drafts.txt").write_text("two nine\n")
    capsys.readouterr()
    flags = ["--mode=replay", f"--model={run}", f"--input={tmp_path / 'drafts.txt'}"]
    assert main([*flags, "--keywords", "--tokens=2"]) == 0
    frames = [line.split(":")[1].split() for line in capsys.readouterr().out.strip().splitlines()]
    assert [len(frame) for frame in frames] == [2, 2, 3, 4]
