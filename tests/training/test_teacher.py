"""Distillation: a teacher's outputs in place of the targets."""

import json
import shutil

import pytest
import stock_models
from helpers import (
    PAIRS,
    WORDS,
    assert_same_run,
    read_lines,
    tiny_config,
    tiny_settings,
    write_pairs,
)

import jaxdiff
from jaxdiff import UserError
from jaxdiff.data.corpus import held_out_rows
from jaxdiff.inference import generation

SOURCES = [source for source, _ in PAIRS]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It has learned to answer with the source's first word, unlike the students' file."""
    folder = tmp_path_factory.mktemp("teacher")
    rows = write_pairs(folder / "rows.jsonl", [(x, "just " + x.split()[0]) for x in SOURCES])
    jaxdiff.fit(tiny_config("arm", rows, train__steps=60), folder / "run")
    return folder / "run"


def student(data, teacher, method="mdm", **changes):
    return tiny_config(method, data, data__teacher=str(teacher), sample__greedy=True, **changes)


def test_a_student_learns_the_teachers_answers_and_is_scored_on_the_references(teacher, tmp_path):
    config = student(write_pairs(tmp_path / "pairs.jsonl"), teacher, "arm", train__steps=60)
    model = jaxdiff.fit(config, tmp_path / "run")
    taught = {x["source"]: x["target"] for x in read_lines(tmp_path / "run/teacher_outputs.jsonl")}
    answers = jaxdiff.load(teacher).generate(SOURCES, greedy=True)
    assert taught == dict(zip(SOURCES, answers, strict=True))
    assert all(text.startswith("just ") for text in model.generate(SOURCES))
    scored = read_lines(tmp_path / "run/predictions.jsonl")
    assert [row["reference"] for row in scored] == [target for _, target in PAIRS]

    model.export(tmp_path / "export")
    assert str(teacher) not in (tmp_path / "export/jaxdiff.json").read_text()
    assert not (tmp_path / "export/teacher_outputs.jsonl").exists()


def test_outputs_are_written_once_and_a_run_resumes_without_its_teacher(
    teacher, tmp_path, monkeypatch
):
    data = write_pairs(tmp_path / "pairs.jsonl")
    copy = shutil.copytree(teacher, tmp_path / "teacher")
    config = student(data, copy, train__checkpoint_every=5)
    jaxdiff.fit(config, tmp_path / "whole")

    predict, callers = generation.generate, []

    def recorded(model, *arguments, **options):
        callers.append(model.settings.method_name)
        return predict(model, *arguments, **options)

    monkeypatch.setattr(generation, "generate", recorded)
    jaxdiff.fit(config, tmp_path / "parts")
    assert callers == ["mdm"]

    shutil.rmtree(copy)
    shutil.rmtree(tmp_path / "parts/checkpoints/10")
    monkeypatch.setenv("JAXDIFF_CACHE", str(tmp_path / "empty"))
    jaxdiff.fit(config, tmp_path / "parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")

    write_pairs(tmp_path / "pairs.jsonl", PAIRS[1:])
    with pytest.raises(UserError, match="has other rows"):
        jaxdiff.fit(config, tmp_path / "parts")


def test_held_out_rows_keep_their_targets_and_are_not_taught(teacher, tmp_path):
    config = student(write_pairs(tmp_path / "pairs.jsonl"), teacher, data__eval="")
    jaxdiff.fit(config, tmp_path / "run")
    held_out = {(x["source"], x["target"]) for x in read_lines(tmp_path / "run/held_out.jsonl")}
    taught = {x["source"] for x in read_lines(tmp_path / "run/teacher_outputs.jsonl")}
    assert held_out and held_out < set(PAIRS)
    assert taught == set(SOURCES) - {source for source, _ in held_out}


def test_sources_alone_are_enough_and_a_short_run_takes_only_those_it_will_read(teacher, tmp_path):
    (tmp_path / "sources.txt").write_text("\n".join(SOURCES))
    config = student(str(tmp_path / "sources.txt"), teacher, train__steps=2, data__eval="")
    with pytest.raises(UserError, match="holds sources alone"):
        jaxdiff.fit(config, tmp_path / "run")
    changes = {"data.eval": write_pairs(tmp_path / "pairs.jsonl"), "data.max_target_len": 0}
    jaxdiff.fit(config, tmp_path / "run", changes)
    assert len(read_lines(tmp_path / "run/teacher_outputs.jsonl")) == 2 * 16
    assert json.loads((tmp_path / "run/config.json").read_text())["data"]["max_target_len"] == 8


def test_a_model_without_a_source_takes_no_teacher(teacher, tmp_path):
    config = student(write_pairs(tmp_path / "pairs.jsonl"), teacher, data__source="")
    with pytest.raises(UserError, match=r"data\.teacher=.* would do nothing"):
        jaxdiff.fit(config, tmp_path / "run")


def test_a_drafter_whose_held_out_output_is_empty_is_told_the_file_and_the_cause(tmp_path):
    base = tmp_path / "base"
    stock_models.save_language_model(base, "llama", [*WORDS, *map(str.upper, WORDS)])
    data = write_pairs(tmp_path / "pairs.jsonl")
    held_out = held_out_rows(tiny_settings("arm", data, data__eval="").data)
    texts = jaxdiff.load(base).generate([row.source for row in held_out], max_new_tokens=1)
    ends = [1, *(text.tokens[0] for text in texts if text.tokens)]
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    changes = {"model.pretrained": base, "data.train": data, "train.steps": 1}
    changes |= {"data.max_source_len": 8, "data.max_target_len": 6}
    with pytest.raises(UserError, match=r"pairs.jsonl that is held out has no .* are empty"):
        jaxdiff.fit("configs/drafter.py:small", tmp_path / "run", changes)
