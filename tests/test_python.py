"""From Python: rows in memory, lengths from the rows, the tutorial and the reference."""

import html
import json
import logging
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import jax
import pandas as pd
import polars as pl
import pytest
import stock_models
from helpers import PAIRS, read_lines, tiny_config, write_pairs
from local_hub import LocalHub

import jaxdiff
from jaxdiff import UserError
from jaxdiff.configs import custom
from jaxdiff.distributed import hardware
from jaxdiff.main import main
from jaxdiff.training.run_settings import settle

ROOT = Path(__file__).parents[1]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
COLUMNS = {"source": SOURCES, "target": TARGETS, "unread": [b"\xff"] * len(PAIRS)}
TABLES = {
    "pairs": lambda: PAIRS,
    "iterator": lambda: map(list, PAIRS),
    "mappings": lambda: pd.DataFrame(COLUMNS).to_dict("records"),
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "dataset": lambda: datasets.Dataset.from_dict(COLUMNS),
}
LONG = [("red " * 40 + "green blue", "RED")] * 3


def config():
    return tiny_config("arm", "", train__steps=8, sample__greedy=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jaxdiff.fit(config(), tmp_path_factory.mktemp("run"), train=PAIRS, eval=PAIRS)


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("kind", TABLES)
def test_any_table_is_the_same_rows(kind, model):
    table = TABLES[kind]
    settings, _ = settle(
        config(), model.loaded.folder, {}, splits={"train": table(), "eval": table()}
    )
    assert settings == model.settings
    assert model.generate(table()) == model.generate(SOURCES)
    assert model.score(table()) == model.score(TARGETS, SOURCES)


def test_the_same_rows_resume_and_others_are_refused(model, tmp_path):
    folder = shutil.copytree(model.loaded.folder, tmp_path / "run")
    before = files_in(folder / "checkpoints/8")
    again = jaxdiff.fit(config(), folder, train=TABLES["polars"](), eval=PAIRS)
    assert (again.results, files_in(folder / "checkpoints/8")) == (model.results, before)
    with pytest.raises(UserError, match="other rows"):
        jaxdiff.fit(config(), folder, train=PAIRS[1:], eval=PAIRS)


def test_one_string_gives_one_result(model):
    assert model.generate("red") == model.generate({"source": "red"}) == model.generate(["red"])[0]
    assert model.score("RED", "red") == model.score(["RED"], ["red"])[0]


def test_evaluate_gives_the_scores_of_a_run_and_writes_nothing(model):
    folders = model.loaded.folder, Path(model.settings.data.train).parent
    before = list(map(files_in, folders))
    assert model.evaluate(TABLES["pandas"]()) == model.results | {"data": "data"}
    assert model.evaluate(model.settings.data.eval) == model.results
    assert list(map(files_in, folders)) == before


def test_rows_that_cannot_be_read_are_named(model, tmp_path):
    for rows, message in [
        ([*PAIRS[:2], ("a", "b", "c")], "train, row 3: it is neither"),
        ([PAIRS[0], "a"], "train, row 2: it must fill the columns"),
        (pd.DataFrame({"text": ["a"]}), "no column 'source'. The columns are: text"),
        ([("a", "\ud800")], "not valid UTF-8"),
        (datasets.DatasetDict(), "Choose one split"),
        ([], "train has no rows"),
    ]:
        with pytest.raises(UserError, match=message):
            jaxdiff.fit(config(), tmp_path, train=rows)
    with pytest.raises(UserError, match="Row 1: this model needs a source"):
        model.evaluate(SOURCES)


def test_strings_are_plain_text_and_a_presets_own_data_gives_way(tmp_path):
    plain, _ = settle(config(), tmp_path, {}, splits={"train": TARGETS})
    assert (plain.data.source, plain.sample.greedy) == ("", False)
    data = settle("configs/xsum.py", tmp_path, {}, splits={"train": PAIRS})[0].data
    assert (data.eval, data.test) == ("", "")
    assert read_lines(Path(data.train))[0] == {"document": "red", "summary": "RED"}


def test_a_run_shows_a_row_its_pace_and_what_was_cut(tmp_path, caplog, monkeypatch):
    log = logging.getLogger("jaxdiff")
    for name, value in (("handlers", []), ("propagate", True), ("level", logging.NOTSET)):
        monkeypatch.setattr(log, name, value)
    jaxdiff.fit(config(), tmp_path, train=PAIRS + LONG, eval=LONG[:1])
    assert log.level == logging.NOTSET
    cut = "3 sources were cut to data.max_source_len=32. A value of 44 would hold 99% of the 43."
    order = f"{re.escape(cut)}.*source, 3 tokens: <s> red</s>.*will take about"
    assert re.search(order, caplog.text, re.DOTALL)
    [record] = read_lines(tmp_path / "predictions.jsonl")
    assert record["cut"] == "red " * 10 + "green blue"
    report = (tmp_path / "report.html").read_text()
    assert cut in report and f"<s>{record['cut']}</s>" in report


def test_lengths_come_from_the_rows_up_to_the_budget_and_the_network(tmp_path):
    def lengths(words, rows, **overrides):
        changes = {key.replace("__", "."): value for key, value in overrides.items()}
        data = settle(custom.get_config(words), tmp_path, changes, splits={"train": rows})[0].data
        return data.max_source_len, data.max_target_len

    def rows(source, target):
        return [(f"w{row} " + "w1 " * (source - 1), "w2 " * target) for row in range(10)]

    words = {"data__tokenizer": "words"}
    assert lengths("mdm,small", rows(30, 10), **words) == (40, 16)
    assert lengths("mdm,small", rows(30, 10) * 20 + rows(200, 90)[:1], **words) == (40, 16)
    assert lengths("mdm,small", rows(999, 10), data__max_target_len=9, **words) == (256, 9)
    stock_models.save(tmp_path / "gpt2", "gpt2")
    positions = json.loads((tmp_path / "gpt2/config.json").read_text())["n_positions"]
    source, target = lengths("arm", rows(999, 4), model__pretrained=tmp_path / "gpt2")
    assert source + target == positions and source > target


def test_a_resumed_run_keeps_its_lengths(model, tmp_path):
    open_ended = config()
    open_ended.data.update(max_source_len=0, max_target_len=0)
    splits = {"train": PAIRS, "eval": PAIRS}
    assert settle(open_ended, model.loaded.folder, {}, splits=splits)[0] == model.settings
    assert settle(open_ended, tmp_path, {}, splits=splits)[0].data.max_source_len == 8


def test_loading_reads_no_state_of_the_optimiser(model, tmp_path):
    folder = shutil.copytree(model.loaded.folder, tmp_path / "run")
    for path in (folder / "checkpoints/8/optimizer").rglob("*"):
        if path.is_file():
            path.write_bytes(b"")
    assert jaxdiff.load(folder).loaded.fingerprint == model.loaded.fingerprint


def test_a_compilation_cache_is_given_only_to_those_without_one(monkeypatch, tmp_path):
    own = jax.config.jax_compilation_cache_dir
    monkeypatch.setenv("JAXDIFF_CACHE", str(tmp_path))
    try:
        for before, after in ((own, own), ("", ""), (None, str(tmp_path / "compiled"))):
            jax.config.update("jax_compilation_cache_dir", before)
            hardware.use_compilation_cache()
            assert jax.config.jax_compilation_cache_dir == after
    finally:
        jax.config.update("jax_compilation_cache_dir", own)


def test_a_replay_shows_itself_and_its_text_stays_text(model):
    replay = model.replay("red", prefix="RED")
    assert replay.text == model.generate("red", prefix="RED")
    replay.frames[-1].pieces.append(('"></iframe></script>', "new"))
    [page] = re.fullmatch(
        r'<iframe [^<>]* srcdoc="([^"<>]*)"></iframe>', replay._repr_html_()
    ).groups()
    [frames] = re.findall(r"const replays = ([^<>]*?);\n", html.unescape(page))
    assert json.loads(frames) == json.loads(json.dumps([replay.frames]))


def test_the_command_line_steers_as_python_does(model, tmp_path):
    steering = {"prefix": "RED", "num_return_sequences": 2, "temperature": 2}
    flags = [f"--{name}={value}" for name, value in steering.items()]
    files = (
        f"--input={write_pairs(tmp_path / 'in.jsonl', PAIRS[:2])}",
        f"--output={tmp_path}/out.jsonl",
    )
    assert main(["--mode=generate", f"--model={model.loaded.folder}", *files, *flags]) == 0
    records = [(row["line"], row["prediction"]) for row in read_lines(tmp_path / "out.jsonl")]
    texts = model.generate(PAIRS[:2], **steering)
    assert records == [(line, text) for line, own in enumerate(texts, 1) for text in own]


def test_the_tutorial_runs(tmp_path):
    """As it is, but for its size: a tiny model stands in for BART, and takes two steps."""
    tutorial = ROOT / "examples/tutorial.py"
    assert len(tutorial.read_text().splitlines()) < 30
    stock_models.save(tmp_path / "bart", "bart")
    texts = [f"w{row % 7} w{row % 5} w{row % 3}" for row in range(40)]
    pd.DataFrame({"text": texts, "title": texts}).to_csv(tmp_path / "articles.csv")
    code = f"""
import functools, runpy, jaxdiff
tiny = {{"model.pretrained": "bart", "train.steps": 2}}
tiny |= {{"train.validation_examples": 0, "eval.replays": 0}}
jaxdiff.fit = functools.partial(jaxdiff.fit, overrides=tiny)
runpy.run_path({str(tutorial)!r})
"""
    with LocalHub("someone") as hub:
        done = subprocess.run(
            [sys.executable, "-c", code, "articles.csv", "someone/titles"],
            cwd=tmp_path,
            env=hub.environment(tmp_path / "home"),
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    _, text, _, with_prefix, *_, streamed, from_the_hub = done.stdout.splitlines()
    assert text == streamed == from_the_hub and with_prefix.startswith("The")
    assert "as the network will see it" in done.stderr


def test_the_reference_is_that_of_the_docstrings():
    reference = runpy.run_path(ROOT / "docs/reference.py")
    assert reference["PAGE"].read_text("utf-8") == reference["page"](), "Run docs/reference.py."
