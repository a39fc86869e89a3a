"""What the command line writes, where it refuses to, and that no run loses its work."""

import csv
import dataclasses
import io
import json
import logging
import os
import shutil
import tarfile
import threading
from pathlib import Path

import openpyxl
import pandas
import pytest
from helpers import (
    PAIRS,
    assert_same_run,
    config_file,
    read_lines,
    tiny_config,
    tiny_settings,
    write_pairs,
)

import jaxdiff
from jaxdiff.cli import commands
from jaxdiff.cli.writers import write_records
from jaxdiff.config import resolution
from jaxdiff.main import main
from jaxdiff.storage import checkpoint
from jaxdiff.storage.checkpoint import saved_steps
from jaxdiff.storage.ownership import Owner
from jaxdiff.training.loop import train

CASES = Path(__file__).parents[1] / "cases"
SETTINGS = {"train__steps": 8, "train__checkpoint_every": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("data") / "pairs.jsonl")


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    jaxdiff.fit(tiny_config("arm", data, **SETTINGS), folder).export(folder / "export")
    return folder


@pytest.fixture(autouse=True)
def beside_a_run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "run")
    Path("in.txt").write_text("red\n")


def generate(*flags):
    return main(["--mode=generate", "--model=run", "--input=in.txt", *flags])


def types_of(record):
    return {name: str if isinstance(x, list) else type(x) for name, x in record.items()}


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["exp[1]", "Project [old]/a**b#c\\d"])
def test_a_workdir_may_have_any_name(data, trained, name):
    moved = shutil.copytree("run", name)
    shutil.rmtree(Path(moved, "checkpoints/8"))
    before = set(Path().iterdir())
    train(tiny_settings("arm", data, **SETTINGS), Path(moved))
    assert_same_run(Path(moved), trained)
    assert (saved_steps(Path(moved)), set(Path().iterdir())) == ([6, 8], before)


def test_a_checkpoint_goes_only_once_a_newer_one_has_opened(data, monkeypatch):
    restore = checkpoint.restore

    def damage_and_restore(workdir, like, only=None):
        if only:
            for path in filter(Path.is_file, (workdir / f"checkpoints/{only}/params").rglob("*")):
                path.write_bytes(b"")
        return restore(workdir, like, only)

    monkeypatch.setattr(checkpoint, "restore", damage_and_restore)
    with pytest.raises(jaxdiff.UserError, match=r"step 10 was saved .* but does not open"):
        train(tiny_settings("arm", data, train__steps=20, train__checkpoint_every=2), Path("run"))
    assert (saved_steps(Path("run")), jaxdiff.load("run").step) == ([6, 8, 10], 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mode=eval --model=run --input=u/predictions.jsonl --output=u", "which is an input"),
        ("--mode=eval --model=run/export --input=DATA --output=run/export", "data in the export"),
        ("--mode=eval --model=run --output=run/export/scores", "data in the export"),
        ("--mode=generate --model=run --input=in.txt --output=run/export/a", "data in the export"),
        ("--mode=generate --model=run --input=long.txt --output=a.xlsx", "and a .jsonl --output"),
        (
            "--mode=eval --model=run --output=u",
            "holds results.json, predictions.jsonl, but no jaxdiff results",
        ),
        ("--mode=eval --model=run --output=other", "holds another model"),
        ("--mode=eval --model=run --output=run/export", "holds another model"),
        ("--mode=eval --model=run --output=run/checkpoints/9", "part of the model"),
        ("--mode=generate --model=run --input=a.src --output=a.tgt", "which is an input"),
        ("--mode=generate --model=run --input=in.txt --output=link.txt", "which is an input"),
        ("--mode=generate --model=run --input=in.txt --output=hard.txt", "which is an input"),
        ("--mode=generate --model=run --input=*.src --output=a.src", "which is an input"),
        ("--mode=generate --model=run --input=in.txt --output=DATA", "which is an input"),
        (
            "--mode=generate --model=run --input=in.txt --output=run/config.json",
            "part of the model",
        ),
        ("--mode=generate --model=run --input=in.txt --output=link.json", "part of the model"),
        (
            "--mode=generate --model=run --input=in.txt --output=run/export/README.md",
            "part of the model",
        ),
        ("--mode=export --model=run/export --output=run/export --greedy", "which is an input"),
        ("--mode=compare --runs run --output=run/report.html", "part of the model"),
        ("--mode=plan --config=configs/quickstart.py --workdir=u", "holds plan.json"),
        (
            "--config=configs/quickstart.py --config.data.train=run/predictions.jsonl "
            "--workdir=run",
            "is an input",
        ),
    ],
)
def test_no_mode_writes_over_what_it_reads_or_does_not_own(data, capsys, arguments, message):
    shutil.copytree("run", "other")
    Path("u").mkdir()
    write_pairs(Path("u/predictions.jsonl"))
    for name in ("u/results.json", "u/plan.json", "a.src", "a.tgt"):
        Path(name).write_text("{}")
    Path("long.txt").write_text("red\n" + "red " * 8192 + "red")
    Path("link.txt").symlink_to("in.txt")
    Path("hard.txt").hardlink_to("in.txt")
    Path("link.json").symlink_to("other/model.json")
    before = snapshot()
    assert main(arguments.replace("DATA", data).split()) == 1
    assert message in capsys.readouterr().err
    assert snapshot() == before


def test_an_export_onto_itself_is_left_alone():
    written = Path("run/export/model.safetensors").stat().st_mtime_ns
    assert main(["--mode=export", "--model=run/export", "--output=run/export"]) == 0
    assert Path("run/export/model.safetensors").stat().st_mtime_ns == written


def test_results_may_be_replaced_even_after_a_scorer_failed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxdiff.evaluation.overlap.score", None)
        assert main(["--mode=eval", "--model=run", "--output=scored"]) == 1
    assert [main(["--mode=eval", "--model=run", "--output=scored"]) for _ in range(2)] == [0, 0]
    assert sorted(os.listdir("scored")) == [
        "predictions.jsonl",
        "report.html",
        "results.json",
        "timing.json",
    ]


def test_scores_name_their_weights(data):
    assert jaxdiff.load("run").results["weights"] == jaxdiff.load("run").loaded.fingerprint
    train(tiny_settings("arm", data, seed=1, **SETTINGS), Path("other"))
    shutil.copy("run/results.json", "other")
    jaxdiff.load("other").export("exported")
    assert "have not been scored" in Path("exported/README.md").read_text()


def test_links_pipes_devices_and_standard_output_are_written_through(capfd):
    assert generate("--output=plain.jsonl") == 0
    expected, received = Path("plain.jsonl").read_text(), []
    Path("real").write_text("old")
    Path("real").chmod(0o600)
    Path("link").symlink_to("real")
    Path("null").symlink_to(os.devnull)
    os.mkfifo("fifo")
    reader = threading.Thread(target=lambda: received.append(Path("fifo").read_text()), daemon=True)
    reader.start()
    capfd.readouterr()
    assert [
        generate(f"--output={name}") for name in ("link", "fifo", "null", "-", "/dev/stdout")
    ] == [0] * 5
    reader.join()
    assert (Path("real").read_text(), received, capfd.readouterr().out[: len(expected)]) == (
        expected,
        [expected],
        expected,
    )
    assert (Path("link").is_symlink(), Path("fifo").is_fifo(), Path("null").is_char_device()) == (
        True,
        True,
        True,
    )
    assert Path("real").stat().st_mode & 0o777 == 0o600


def test_outputs_line_up_with_the_input(capsys):
    Path("in.txt").write_bytes((CASES / "blank.txt").read_bytes() + b"\n")
    assert (generate("--output=out.jsonl"), generate("--output=out.txt")) == (0, 0)
    a, b, c = rows = read_lines(Path("out.jsonl"))
    assert [(row["line"], row["source"]) for row in rows] == [(1, "a"), (3, "b"), (5, "c")]
    assert (
        Path("out.txt").read_text()
        == f"{a['prediction']}\n\n{b['prediction']}\n\n{c['prediction']}\n\n"
    )
    error = capsys.readouterr().err
    assert "3 blank lines were skipped" in error
    assert "3 words are not in the tokenizer's vocabulary" in error


def test_an_empty_input_gets_a_message(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    assert generate("--input=-", "--output=out.csv") == 0
    assert "has no rows" in capsys.readouterr().err


TEXTS = ["two\nlines", '  "a", b\t', "猫\x1b", "-5", "=1+1", "@x"]
RECORDS = [{"prediction": text, "unfinished": False, "line": n} for n, text in enumerate(TEXTS)]


def written(name):
    write_records(Owner().file(Path(name)), types_of(RECORDS[0]), RECORDS)
    return name


@pytest.mark.parametrize(
    "name", ["a.jsonl.gz", "a.jsonl.bz2", "a.jsonl.zip", "a.json", "a.parquet", "a.out"]
)
def test_the_name_gives_the_format(name):
    path = written(name)
    frame = (
        pandas.read_parquet(path)
        if name == "a.parquet"
        else pandas.read_json(path, lines=name != "a.json")
    )
    assert frame.to_dict("records") == RECORDS


def test_a_spreadsheet_shows_formulas_as_text_and_plain_text_has_a_line_a_row(warnings):
    for name, separator in (("a.csv", ","), ("a.tsv", "\t")):
        with open(written(name), newline="") as file:
            cells = [row["prediction"] for row in csv.DictReader(file, delimiter=separator)]
        assert cells == [*TEXTS[:4], "'=1+1", "'@x"]
        assert warnings.pop().startswith("2 cells begin with an added ', so that")
    cell = openpyxl.load_workbook(written("a.xlsx")).active["A6"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
    assert Path(written("a.txt")).read_text().splitlines() == ["two\\nlines", *TEXTS[1:]]


def test_a_data_frame_gives_an_output_a_row():
    model, frame = (
        jaxdiff.load("run"),
        pandas.DataFrame({"source": ["red", None, "blue green"], "id": [1, 2, 3]}),
    )
    first, _, last = model.generate(["red", "", "blue green"])
    assert model.generate(frame) == model.generate(frame.convert_dtypes()) == [first, "", last]


def test_a_damaged_log_never_blocks_resuming(data, warnings):
    lines = Path("run/metrics.jsonl").read_bytes().splitlines(keepends=True)
    Path("run/metrics.jsonl").write_bytes(
        b"".join([*lines[:2], b"\0" * 9, *lines[3:], b"\xff\n[]\n", b"\0" * 99])
    )
    train(tiny_settings("arm", data, train__steps=9), Path("run"))
    assert [line["step"] for line in read_lines(Path("run/metrics.jsonl"))] == [
        1,
        2,
        4,
        5,
        6,
        7,
        8,
        9,
    ]
    assert "3 damaged lines" in warnings[0]


@pytest.mark.parametrize("name", ["config.json", "model.json", "tokenizer.json"])
def test_a_damaged_file_is_named(data, capsys, name):
    Path("run", name).write_text(Path("run", name).read_text()[:40])
    for flags in (
        ["--mode=eval", "--model=run"],
        [config_file(Path("a.py"), tiny_settings("arm", data)), "--workdir=run"],
    ):
        assert main(flags) == 1
        assert f"run/{name}" in capsys.readouterr().err


def test_adding_data_eval_to_a_run_is_refused_by_that_name(data):
    train(tiny_settings("arm", data, data__eval="", train__steps=0), Path("held"))
    with pytest.raises(jaxdiff.UserError, match=r"other settings: data\.eval"):
        train(tiny_settings("arm", data), Path("held"))


def test_the_summary_says_that_a_run_diverged(data, capsys):
    assert "diverged" not in jaxdiff.load("run").results
    config = tiny_settings("arm", data, train__learning_rate=1e3, train__log_every=50)
    assert main([config_file(Path("a.py"), config)]) == 0
    assert "The run diverged" in capsys.readouterr().out
    assert "The run diverged" in Path("runs/a/report.html").read_text()


def test_escapes_never_reach_the_terminal_and_long_text_is_cut_to_fit(capsys):
    Path("\x1b[2J.csv").write_text("source,target\n" + "猫" * 270 + ",\x1b]0;x\x07\n")
    Path("bad.csv").write_text("\x1b[2J,x\na,b\n")
    assert main(["--mode=eval", "--model=run", "--input=\x1b[2J.csv", "--output=\x1b[1m"]) == 0
    assert generate("--input=bad.csv", "--output=\x1b.jsonl") == 1
    assert generate("--output=\x1b.jsonl") == 0
    shown = "".join(capsys.readouterr())
    assert not {"\x1b", "\x07"} & set(shown)
    assert "The columns are: \\x1b[2J" in shown
    assert "source: " + "猫" * 119 in shown


def test_several_references_and_grouping():
    def scored(name, *flags):
        assert (
            main(
                ["--mode=eval", "--model=run", f"--input={CASES / name}", "--output=scored", *flags]
            )
            == 0
        )
        return [
            row.get("references", row["reference"])
            for row in read_lines(Path("scored/predictions.jsonl"))
        ]

    greetings = ["hello to you my friend", "good morning dear old neighbour"]
    assert (scored("multi.jsonl"), scored("multiref.jsonl")) == ([["x y", "x z"]], greetings)
    assert scored("multiref.jsonl", "--config.eval.group_by_source") == [greetings]
    assert scored("multiref.jsonl", "--config.eval.glge", "--config.eval.max_examples=1") == [
        greetings
    ]
    assert "Treebank" in json.loads(Path("scored/results.json").read_text())["scorers"]["rougeL"]


def test_held_out_rows_keep_all_their_references():
    data = write_pairs(Path("a.jsonl"), [(source, [target, "RED"]) for source, target in PAIRS])
    jaxdiff.fit(tiny_config("arm", data, data__eval="", train__steps=0), "held")
    assert main(["--mode=eval", "--model=held"]) == 0
    assert [len(row["references"]) for row in read_lines(Path("held/predictions.jsonl"))] == [2, 2]


def test_an_output_too_long_for_a_workbook_is_refused_and_all_are_kept():
    records = [{"prediction": text} for text in ("a", "b" * 32_768, "c")]
    with pytest.raises(jaxdiff.UserError, match=r"a\.xlsx would cut an output, so all are in"):
        write_records(Owner().file(Path("a.xlsx")), {"prediction": str}, iter(records))
    assert [read_lines(path) for path in Path().glob("a*")] == [records]


def test_likelihoods_go_into_parquet():
    records = [{"target": "a", "nll": 1.5, "tokens": 2, "standard_error": 0.0, "exact": True}]
    write_records(Owner().file(Path("a.parquet")), types_of(records[0]), records)
    assert pandas.read_parquet("a.parquet").to_dict("records") == records


def test_other_scores_get_a_named_folder_and_count_the_rows_that_were_trained_on(capsys):
    write_pairs(Path("other.jsonl"), [*PAIRS[:15], ("red red", "RED")])
    before = snapshot()
    assert main(["--mode=eval", "--model=run", "--input=other.jsonl"]) == 0
    assert before.items() <= snapshot().items()
    [folder] = Path("run").glob("eval-other-*")
    assert json.loads((folder / "results.json").read_text())["trained_on"] == 15
    shown = capsys.readouterr().out
    assert f"report.html in {folder}." in shown
    for text in (shown, (folder / "report.html").read_text()):
        assert "15 of these examples are in the training data too" in text


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        ("--model=run --batch_size=4", "run"),
        ("--model=run --checkpoint=6", "run/eval-checkpoint-6-*"),
        ("--model=run --top_k=2 --seed=1 --output=run", "run/eval-seed-1-top_k-2-*"),
        ("--model=run --config.data.test=DATA", "run/eval-test-pairs.jsonl-*"),
        ("--model=run/export --input=DATA", "runs/eval-export-pairs-*"),
    ],
)
def test_only_a_runs_own_evaluation_goes_beside_its_weights(data, monkeypatch, flags, pattern):
    folders = []
    monkeypatch.setattr(commands, "evaluate", lambda _, __, folder, ___: folders.append(folder))
    assert main(["--mode=eval", *flags.replace("DATA", data).split()]) == 0
    assert [folder.match(pattern) for folder in folders] == [True]


def test_an_export_holds_nothing_counted_from_the_training_text():
    model = jaxdiff.load("run")
    metadata = model.loaded.metadata
    assert metadata.task.phrases
    rows = "/cache/rows/train-" + "ab" * 12 + ".jsonl"
    changes = {"data.train": rows, "sample.sampler": "verified", "sample.drafts": "phrases"}
    settings = resolution.changed(model.settings, changes)
    metadata = metadata._replace(settings=settings, cuts=("3 targets were cut",))
    results = model.results | {"sample": settings.sample.to_dict()}
    jaxdiff.Model(dataclasses.replace(model.loaded, metadata=metadata), results).export("out")
    stored = json.loads(Path("out/jaxdiff.json").read_text())
    assert (stored["data_digest"], stored["cuts"]) == ("", [])
    assert stored["targets"] == {"longest": 6, "mean": 6}
    assert stored["settings"]["data"]["train"] == "train.jsonl"
    assert stored["settings"]["sample"]["drafts"] == "auto"
    assert "passes" not in stored["results"]  # The export would take more.
    assert not Path("out/phrases.json").exists()


def test_an_older_export_opens_and_loses_its_phrases_when_it_is_written_again():
    with tarfile.open(CASES.parent / "storage/old_formats/format_4.tar.xz") as archive:
        archive.extractall(filter="data")
    Path("bart-export/phrases.json").write_text("[[-1, -1, 1, 2, 3, 3]]")
    assert jaxdiff.load("bart-export").loaded.metadata.task.phrases
    shutil.copytree("bart-export", "again")
    Path("again/.partial-a1b2c3d4").mkdir()
    later = jaxdiff.load("bart").loaded
    later = dataclasses.replace(later, weights={k: x + 1 for k, x in later.params.items()}, step=41)
    jaxdiff.Model(later).export("again")
    jaxdiff.load("bart-export").export("bart-export")
    assert sorted(os.listdir("again")) == sorted(os.listdir("bart-export"))
    assert not Path("again/phrases.json").exists()
    assert jaxdiff.load("bart-export").loaded.metadata.data_digest == ""
    assert "41 steps" in Path("again/README.md").read_text()


def test_an_export_that_names_phrases_and_has_none_drafts_from_its_other_sources():
    marker = Path("run/export/jaxdiff.json")
    stored = json.loads(marker.read_text())
    stored["settings"]["sample"] |= {"sampler": "verified", "drafts": "lookup, phrases"}
    marker.write_text(json.dumps(stored))
    expected = read_lines(Path("run/predictions.jsonl"))[0]
    assert jaxdiff.load("run/export").generate(expected["source"], seed=0) == expected["prediction"]


def test_only_its_own_run_replaces_an_export_and_an_edited_card_stays():
    card = Path("run/export/README.md")
    jaxdiff.load("run", 6).export("run/export")
    assert (jaxdiff.load("run/export").step, "for 6 steps" in card.read_text()) == (6, True)
    card.write_text("My own words.")
    for step in (8, 6):
        jaxdiff.load("run", step).export("run/export")
        assert (jaxdiff.load("run/export").step, card.read_text()) == (step, "My own words.")

    for name, old, new in (
        ("model.json", '"data_digest": "', '"data_digest": "0'),
        ("config.json", '"seed": 0', '"seed": 1'),
    ):
        other = shutil.copytree("run", Path("other"), dirs_exist_ok=True)
        (other / name).write_text((other / name).read_text().replace(old, new))
        before = snapshot()
        with pytest.raises(jaxdiff.UserError, match="run/export holds another model"):
            jaxdiff.load(other).export("run/export")
        assert snapshot() == before


def test_the_root_logger_stays_as_it_was(data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        jaxdiff.fit(tiny_config("arm", data, **SETTINGS), "run", {"train.steps": 9})
        assert logging.root.handlers == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model=run --input=in.txt --top-p=0.9", "no flag --top-p. Did you mean --top_p?"),
        ("--model=run --input=in.txt --batch-size=2", "Did you mean --batch_size?"),
        ("--modle=run --input=in.txt --steps=2", "no flag --modle. Did you mean --model?"),
        ("--model=run --input=1969-07-20", "--input takes a file, or - for standard input"),
        ("--model=run --input=" + "word" * 99, "--input takes a file, or - for standard input"),
    ],
)
def test_a_mistyped_flag_is_told_the_nearest(capsys, flags, message):
    assert main(["--mode=generate", "--output=-", *flags.split()]) == 1
    assert message in capsys.readouterr().err
