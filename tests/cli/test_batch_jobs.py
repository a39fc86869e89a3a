"""A batch job resumes, keeps its output to itself, and carries its input's columns."""

import datetime
import itertools
import json
import signal
import subprocess
from pathlib import Path

import pandas
import pytest
from helpers import PAIRS, command, read_lines, tiny_config, write_pairs
from servers import until

import jaxdiff
from jaxdiff.inference import likelihood, runner
from jaxdiff.main import main

CASES = Path(__file__).parents[1] / "cases"
BATCH = 4
ROWS = [
    {"id": n, "source": source, "target": target} for n, (source, target) in enumerate(PAIRS * 5)
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    config = tiny_config("arm", write_pairs(folder / "pairs.jsonl"), data__max_source_len=8)
    jaxdiff.fit(config, folder / "run")
    return folder / "run"


@pytest.fixture(autouse=True)
def job(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(ROWS)
    common = [f"--model={run}", "--input=in.jsonl", f"--batch_size={BATCH}"]
    return lambda *flags: main(["--mode=generate", *common, "--output=out.jsonl", *flags])


class Work:
    """Counts the rows that are computed, and fails like a kill once `left` of them have been."""

    def __init__(self, monkeypatch):
        self.rows, self.left = 0, None
        for module, name, rows in (runner, "_answer_of", 1), (likelihood, "score_batch", BATCH):
            monkeypatch.setattr(module, name, self._counted(getattr(module, name), rows))

    def _counted(self, function, rows):
        def counted(*arguments):
            if self.left is not None and self.rows >= self.left:
                raise KeyboardInterrupt
            self.rows += rows
            return function(*arguments)

        return counted


@pytest.fixture
def work(monkeypatch):
    return Work(monkeypatch)


def write(rows):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("flags", [["--temperature=2", "--seed=3"], ["--mode=score"]])
def test_a_job_that_is_stopped_ends_with_the_same_bytes_and_repeats_no_row(job, work, flags):
    assert job(*flags, "--output=whole.jsonl") == 0
    work.rows = 0
    for work.left in (5, 70, 129, 197 - BATCH):
        assert job(*flags) == 130
        with Path("out.jsonl.journal").open("a") as file:
            file.write("[12, {")  # as a kill may leave it
    work.left = None
    assert job(*flags) == 0
    assert work.rows == len(ROWS)
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    assert [record["id"] for record in read_lines(Path("out.jsonl"))] == list(range(len(ROWS)))
    assert {path.name for path in Path().iterdir()} == {"in.jsonl", "out.jsonl", "whole.jsonl"}


def test_a_job_resumes_with_the_seed_that_it_drew(job, work, monkeypatch):
    monkeypatch.setattr("jaxdiff.inference.loaded_model.fresh_seed", itertools.count(41).__next__)
    work.left = 50
    assert job("--temperature=2") == 130
    work.left = None
    assert job("--temperature=2") == job("--temperature=2", "--seed=41", "--output=41.jsonl") == 0
    assert work.rows == 2 * len(ROWS)
    assert read_lines(Path("out.jsonl")) == read_lines(Path("41.jsonl"))


def test_other_options_and_mended_rows_never_mix_with_the_old_ones(job, work):
    work.left = 140
    assert job("--temperature=2", "--seed=1") == 130
    work.left = 150
    assert job("--temperature=2", "--seed=2") == 130
    write([ROWS[0] | {"source": "black blue"}, *ROWS[1:]])
    work.rows, work.left = 0, None
    assert job("--temperature=2", "--seed=1") == 0
    assert work.rows == len(ROWS) - 140 + 1
    assert job("--temperature=2", "--seed=1", "--output=whole.jsonl") == 0
    assert read_lines(Path("out.jsonl")) == read_lines(Path("whole.jsonl"))


def test_a_broken_line_is_named_before_any_work(job, work, capsys):
    with Path("in.jsonl").open("a") as file:
        file.write("{broken\n")
    assert (job(), work.rows) == (1, 0)
    assert f"line {len(ROWS) + 1}" in capsys.readouterr().err


def test_a_second_job_is_refused_until_the_first_is_killed(job, run, capsys):
    flags = ["--mode=generate", f"--model={run}", "--input=-", "--output=out.jsonl"]
    with subprocess.Popen(command(*flags), stdin=subprocess.PIPE) as first:
        try:
            until(Path("out.jsonl.journal").exists, seconds=120)
            assert job() == 1
        finally:
            first.send_signal(signal.SIGKILL)
    assert "Another job is writing to out.jsonl" in capsys.readouterr().err
    assert job() == 0


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet", "out.xlsx", "out.csv"])
def test_records_carry_the_other_columns(job, name):
    day = datetime.date(2020, 1, 2)
    columns = {"id": [7, 8], "source": ["red", "blue"], "line": ["a", None], "day": [day, day]}
    pandas.DataFrame(columns | {"input_line": [0.5, 2], "tags": [["x"], []]}).to_parquet(
        "in.parquet"
    )
    assert job("--input=in.parquet", f"--output={name}") == 0
    readers = {"parquet": pandas.read_parquet, "xlsx": pandas.read_excel, "csv": pandas.read_csv}
    read = readers.get(name[4:], lambda name: pandas.DataFrame(read_lines(Path(name))))
    first = read(name).iloc[0]
    assert list(first["id":].index) == ["id", "input_input_line", "day", "input_line", "tags"]
    assert (first["line"], *first["id":"input_line"]) == (1, 7, "a", "2020-01-02", 0.5)
    assert first["tags"] == (["x"] if name == "out.jsonl" else '["x"]')


def test_a_missing_source_gets_no_text_and_a_cut_one_is_marked(job, run, capsys):
    rows = read_lines(CASES / "missing_and_long.jsonl")
    assert job(f"--input={CASES}/missing_and_long.jsonl") == 0
    records = read_lines(Path("out.jsonl"))
    assert [record["source_cut"] for record in records] == [False, False, True]
    assert (records[1]["prediction"], records[1]["finish_reason"]) == ("", "no_source")
    results = jaxdiff.load(run).generate(rows)
    assert [(x, x.finish_reason, x.source_cut) for x in results] == [
        (x["prediction"], x["finish_reason"], x["source_cut"]) for x in records
    ]
    assert "cut to 8 tokens, the most that this model reads" in capsys.readouterr().err
