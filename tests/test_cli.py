"""The command line and the shipped configs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PAIRS, config_file, read_lines, tiny_config, write_pairs

import jaxdiff
from jaxdiff import config as configs
from jaxdiff import train
from jaxdiff.main import main
from jaxdiff.methods import METHODS

SHIPPED = sorted(path.stem for path in (Path(__file__).parents[1] / "configs").glob("[!_]*.py"))
TINY = [f"--config.{flag}" for flag in ("model.layers=1", "model.width=16", "model.heads=2", "train.steps=2")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    config = tiny_config("two_step", write_pairs(folder / "pairs.jsonl"), train__steps=60)
    assert main([config_file(folder / "tiny.py", config), f"--workdir={folder}"]) == 0
    return folder


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_leaves_its_results(run):
    results, rows = json.loads((run / "results.json").read_text()), read_lines(run / "predictions.jsonl")
    assert [(row["source"], row["reference"]) for row in rows] == PAIRS
    assert results["exact_match"] == pytest.approx(
        100 * sum(row["prediction"] == row["reference"] for row in rows) / 40
    )
    assert {"rouge1", "rouge2", "rougeL", "bleu4"} < results["scorers"].keys()


@pytest.mark.parametrize("count", [0, 1, 17])
def test_generate_gives_a_line_for_each_row_like_the_python_call(run, count):
    sources = [source for source, _ in PAIRS[-1 : -1 - count : -1]]
    Path("in.txt").write_text("\n".join(sources))
    assert main(["--mode=generate", f"--model={run}", "--input=in.txt", "--output=new/out.jsonl", "--steps", "3"]) == 0
    model, rows = jaxdiff.load(run), read_lines(Path("new/out.jsonl"))
    assert [row["source"] for row in rows] == sources
    assert [row["prediction"] for row in rows] == model.generate([{"Source": source} for source in sources], steps=3)


def test_references_never_reach_the_sampler(run):
    write_pairs(Path("other.jsonl"), [(source, "x") for source, _ in PAIRS])
    assert main(["--mode=eval", f"--model={run}", "--input=other.jsonl", "--output=scored"]) == 0
    ours, theirs = (read_lines(folder / "predictions.jsonl") for folder in (run, Path("scored")))
    assert [row["prediction"] for row in ours] == [row["prediction"] for row in theirs]


def test_a_fault_late_in_the_input_leaves_the_old_output(run):
    Path("in.jsonl").write_text('{"source": "red"}\n' * 600 + "{")
    Path("out.jsonl").write_text("old")
    assert main(["--mode=generate", f"--model={run}", "--input=in.jsonl", "--output=out.jsonl"]) == 1
    assert Path("out.jsonl").read_text() == "old"


def test_plain_text_trains_samples_and_infills():
    Path("notes.txt").write_text("\n".join(source for source, _ in PAIRS))
    flags = [
        "--config.data.train=notes.txt",
        "--config.eval.judge=",
        "--config.sample.steps=4",
        "--config.data.max_target_len=16",
    ]
    assert main(["--config=configs/custom.py:dilm_m,small", *TINY, *flags]) == 0
    model = "--model=runs/custom-dilm_m-small"
    results = json.loads(Path("runs/custom-dilm_m-small/results.json").read_text())
    assert (results["examples"], results["real_mean_length"] > 0, "nll" in results) == (2, True, False)

    Path("notes.txt").unlink()  # The held-out rows are in the workdir.
    assert main(["--mode=eval", model, "--output=again"]) == 0
    assert json.loads(Path("again/results.json").read_text()) == results
    assert main(["--mode=generate", model, "--num_samples=2", "--output=out.jsonl"]) == 0
    assert len(read_lines(Path("out.jsonl"))) == 2
    Path("drafts.txt").write_text("red ___ blue\ngreen ___\n")
    assert main(["--mode=infill", model, "--input=drafts.txt", "--output=out.jsonl", "--tokens=3"]) == 0
    first, second = (row["prediction"] for row in read_lines(Path("out.jsonl")))
    assert (first[:3], first[-5:], second[:5]) == ("red", " blue", "green")
    Path("drafts.txt").write_text("blue red\ngreen\n")
    assert main(["--mode=infill", model, "--input=drafts.txt", "--output=out.jsonl", "--keywords"]) == 0
    first = read_lines(Path("out.jsonl"))[0]
    assert (first["draft"], "red" in first["prediction"].partition("blue")[2]) == (["blue", "red"], True)


def test_bart_takes_plain_text_too():
    Path("notes.txt").write_text("\n".join(source for source, _ in PAIRS))
    flags = ["--config.data.train=notes.txt", "--config.eval.judge=", "--config.model.pretrained=", "--workdir=run"]
    assert main(["--config=configs/custom.py:small", *TINY, *flags]) == 0
    assert len(jaxdiff.load("run").generate(num_samples=2)) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs --config"),
        ("--config=configs/nothing.py", "The shipped configs are: configs/custom.py"),
        ("--config=configs/xsum.py:tiny", "'tiny'; it must be one of"),
        ("--config=configs/xsum.py --steps=3", "--steps does not apply to --mode=train"),
        ("--config=configs/xsum.py --config.train.step=3", "Did you mean train.steps?"),
        ("--config=configs/xsum.py --config.train.steps=many", "train.steps must be a whole number"),
        ("--config=configs/xsum.py --config.train.batch_size=0", "train.batch_size must be above 0"),
        ("--config=configs/xsum.py --config.method.objective=mse", "one of: ctc, cross_entropy"),
        ("--config=configs/xsum.py --config.method.name=arm", "FILE.py:arm"),
        ("--config=configs/xsum.py --config.model.layers=2", "has its own size"),
        ("--config=configs/xsum.py --config.sample.merge_repeats=true", "merge_repeats does not apply"),
        ("--config=configs/xsum.py:arm --config.model.causal_decoder=false", "arm needs model.causal_decoder=True"),
        ("--config=configs/msnews.py", "github.com/microsoft/glge"),
        ("--config=configs/msqg.py:small", "github.com/microsoft/glge"),
        ("--config=configs/custom.py", "--config.data.train=FILE"),
        ("--config=configs/custom.py --config.data.train=no.csv", "no.csv does not exist"),
        (
            "--config=configs/custom.py --config.data.train=RUN/pairs.jsonl --config.model.pretrained=./no",
            "is not a folder",
        ),
        ("--mode=eval --model=RUN --config.data.eval=~/no.csv", f"{Path.home()}/no.csv does not exist"),
        ("--config=configs/quickstart.py --config.data.eval=RUN/tiny.py", "the name must end in"),
        ("--mode=eval --model=nowhere", "no model at nowhere"),
        ("--mode=eval --model=.", "not a jaxdiff workdir"),
        ("--mode=eval --model=RUN --top_k=3", "top_k does not apply to two_step"),
        ("--mode=eval --model=RUN --steps=0", "steps must be at least 1"),
        ("--mode=eval --model=RUN --config.model.width=8", "cannot be changed in a trained model"),
        ("--mode=generate --model=RUN --output=o --num_samples=2", "needs sources"),
        ("--mode=generate --model=RUN --input=RUN/pairs.jsonl --output=RUN/pairs.jsonl", "would overwrite"),
    ],
)
def test_a_mistake_gets_a_short_message(run, capsys, arguments, message):
    assert main(arguments.replace("RUN", str(run)).split()) == 1
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) <= 3


def test_a_folder_with_other_files_of_the_same_names_is_left_alone(run, capsys):
    Path("config.json").write_text("mine")
    assert main([f"--config={run}/tiny.py", "--workdir=."]) == 1
    assert "holds config.json, but no jaxdiff run" in capsys.readouterr().err
    assert Path("config.json").read_text() == "mine"


def test_python_mistakes(run):
    model = jaxdiff.load(run)
    for texts, message in (("red", "a list of sources"), ([7], "Source 1 is neither"), ([{"a": "b"}], "no column")):
        with pytest.raises(jaxdiff.UserError, match=message):
            model.generate(texts)


@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_config_is_valid(name):
    on_bart = name in ("xsum", "squad", "msnews", "msqg")
    for method in ["two_step", "arm", "mdm"] if on_bart else METHODS:
        for words in (method, f"small,{method}"):
            config, _ = configs.load_file(f"configs/{name}.py:{words}")
            config.data.update(train="task:dates:train", eval="")
            assert configs.finalize(config).method.name == method


def test_the_paper_configs_have_the_papers_settings():
    for name, steps in {"xsum": 80_000, "msnews": 20_000, "squad": 10_000, "msqg": 10_000}.items():
        config, _ = configs.load_file(f"configs/{name}.py")
        assert (config.train.steps, config.train.batch_size, config.train.learning_rate) == (steps, 512, 5e-5)
        assert (config.method.objective, config.model.causal_decoder, config.sample.steps) == ("ctc", True, 200)


def test_a_long_run_on_a_cpu_says_so_before_it_starts(run, monkeypatch, warnings):
    monkeypatch.setattr(train, "_run", lambda *_: None)
    config = tiny_config("two_step", str(run / "pairs.jsonl"), train__steps=10**9, train__batch_size=512)
    train.train(config, Path("long"))
    assert "days" in warnings[0]
    assert ":small" in warnings[0]


def test_help_needs_no_jax_and_a_run_needs_no_pytorch(run):
    shutil.copytree(run, "copy")
    code = """
import sys
import jaxdiff.main
assert "jax" not in sys.modules
assert jaxdiff.main.main(["--mode=eval", "--model=copy"]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
