"""The command line and the shipped configs."""

import json
import shutil
import subprocess
import sys
import types
from pathlib import Path

import jax
import pytest
from helpers import (
    METHOD_NAMES,
    PAIRS,
    SAMPLER_EXAMPLE,
    config_file,
    read_lines,
    tiny_settings,
    write_pairs,
)
from huggingface_hub.utils import disable_progress_bars

import jaxdiff
from jaxdiff import config as configs
from jaxdiff.config import resolution
from jaxdiff.config.files import load_file
from jaxdiff.configs import NAMES
from jaxdiff.distributed import sharding
from jaxdiff.inference import generation, programs
from jaxdiff.inference.requests import Request
from jaxdiff.main import main
from jaxdiff.methods import METHODS
from jaxdiff.training import loop
from jaxdiff.training.run_settings import settle

SHIPPED = sorted(path.stem for path in (Path(__file__).parents[2] / "configs").glob("[!_]*.py"))
TINY = [
    f"--config.{flag}"
    for flag in ("model.layers=1", "model.width=16", "model.heads=2", "train.steps=2")
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    config = tiny_settings("two_step", write_pairs(folder / "pairs.jsonl"), train__steps=60)
    assert main([config_file(folder / "tiny.py", config), f"--workdir={folder}"]) == 0
    return folder


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_leaves_its_results(run):
    results, rows = (
        json.loads((run / "results.json").read_text()),
        read_lines(run / "predictions.jsonl"),
    )
    assert [(row["source"], row["reference"]) for row in rows] == PAIRS
    assert results["sampler"] == "ddim"
    assert results["exact_match"] == pytest.approx(
        100 * sum(row["prediction"] == row["reference"] for row in rows) / 40
    )
    assert {"rouge1", "rouge2", "rougeL", "bleu4"} < results["scorers"].keys()


@pytest.mark.parametrize("count", [0, 1, 17])
def test_generate_gives_a_line_for_each_row_like_the_python_call(run, count):
    sources = [source for source, _ in PAIRS[-1 : -1 - count : -1]]
    Path("in.txt").write_text("\n".join(sources))
    assert (
        main(
            [
                "--mode=generate",
                f"--model={run}",
                "--input=in.txt",
                "--output=new/out.jsonl",
                "--steps",
                "3",
            ]
        )
        == 0
    )
    model, rows = jaxdiff.load(run), read_lines(Path("new/out.jsonl"))
    assert [row["source"] for row in rows] == sources
    assert [row["prediction"] for row in rows] == model.generate(
        [{"Source": source} for source in sources], steps=3
    )


def test_progress_is_told_as_each_text_ends_and_before_the_answers(run, capsys):
    events, model = [], jaxdiff.load(run)
    config = model.loaded.configure(batch_size=16)
    requests = [Request([5, 6], config.sampler, number=number) for number in range(40)]
    bar = types.SimpleNamespace(update=lambda: events.append("ended"))
    for _ in generation.answers(model.loaded, requests, config, bar=bar):
        events.append("answer")
    assert events == ["ended"] * 40 + ["answer"] * 40
    assert main(["--mode=eval", f"--model={run}", "--output=scored"]) == 0
    assert "40/40" in capsys.readouterr().err
    model.generate(["red"])
    assert "Generating" not in capsys.readouterr().err


def test_references_never_reach_the_sampler(run):
    write_pairs(Path("other.jsonl"), [(source, "x") for source, _ in PAIRS])
    assert main(["--mode=eval", f"--model={run}", "--input=other.jsonl", "--output=scored"]) == 0
    ours, theirs = (read_lines(folder / "predictions.jsonl") for folder in (run, Path("scored")))
    assert [row["prediction"] for row in ours] == [row["prediction"] for row in theirs]


def test_a_fault_late_in_the_input_leaves_the_old_output(run):
    Path("in.jsonl").write_text('{"source": "red"}\n' * 600 + "{")
    Path("out.jsonl").write_text("old")
    assert (
        main(["--mode=generate", f"--model={run}", "--input=in.jsonl", "--output=out.jsonl"]) == 1
    )
    assert Path("out.jsonl").read_text() == "old"


def test_plain_text_trains_samples_and_infills():
    Path("notes.txt").write_text("\n".join(source for source, _ in PAIRS))
    flags = [
        "--config.data.train=notes.txt",
        "--config.eval.judge=",
        "--config.sample.steps=4",
        "--config.data.max_target_len=16",
        "--config.train.validation_examples=0",
        "--config.eval.replays=0",
    ]
    assert main(["--config=configs/custom.py:dilm_m,small", *TINY, *flags]) == 0
    model = "--model=runs/custom-dilm_m-small"
    results = json.loads(Path("runs/custom-dilm_m-small/results.json").read_text())
    assert (results["examples"], results["real_mean_length"] > 0, "nll" in results) == (
        2,
        True,
        False,
    )

    Path("notes.txt").unlink()  # The held-out rows are in the workdir.
    assert main(["--mode=eval", model, "--output=again"]) == 0
    assert json.loads(Path("again/results.json").read_text()) == results
    assert main(["--mode=generate", model, "--num_samples=2", "--output=out.jsonl"]) == 0
    assert len(read_lines(Path("out.jsonl"))) == 2
    Path("drafts.txt").write_text("red ___ blue\ngreen ___\n")
    assert (
        main(["--mode=infill", model, "--input=drafts.txt", "--output=out.jsonl", "--tokens=3"])
        == 0
    )
    first, second = (row["prediction"] for row in read_lines(Path("out.jsonl")))
    assert (first[:3], first[-5:], second[:5]) == ("red", " blue", "green")
    Path("drafts.txt").write_text("blue red\ngreen\n")
    assert (
        main(["--mode=infill", model, "--input=drafts.txt", "--output=out.jsonl", "--keywords"])
        == 0
    )
    first = read_lines(Path("out.jsonl"))[0]
    assert (first["draft"], "red" in first["prediction"].partition("blue")[2]) == (
        ["blue", "red"],
        True,
    )


def test_bart_takes_plain_text_too():
    Path("notes.txt").write_text("\n".join(source for source, _ in PAIRS))
    flags = [
        "--config.data.train=notes.txt",
        "--config.eval.judge=",
        "--config.model.pretrained=",
        "--config.train.validation_examples=0",
        "--config.eval.replays=0",
        "--config.eval.max_examples=4",
        "--workdir=run",
    ]
    assert main(["--config=configs/custom.py:small", *TINY, *flags]) == 0
    assert len(set(jaxdiff.load("run").generate(num_samples=4))) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs --config"),
        (
            "--config=configs/nothing.py",
            "The shipped configs are: configs/ablation.py, configs/custom.py",
        ),
        ("--config=configs/xsum.py:tiny", "'tiny'; it must be one of"),
        ("--config=configs/xsum.py --steps=3", "--steps does not apply to --mode=train"),
        ("--config=configs/xsum.py --config.train.lr=1", "Did you mean train.learning_rate?"),
        ("--config=configs/xsum.py --train.steps=3", "Did you mean --config.train.steps?"),
        ("--config=configs/xsum.py --config.train.step=3", "Did you mean train.steps?"),
        (
            "--config=configs/xsum.py --config.train.steps=many",
            "train.steps must be a whole number",
        ),
        (
            "--config=configs/xsum.py --config.train.batch_size=-1",
            "train.batch_size must",
        ),
        ("--config=configs/xsum.py --config.method.objective=mse", "one of: ctc, cross_entropy"),
        ("--config=configs/xsum.py --config.method.name=arm", "FILE.py:arm"),
        (
            "--config=configs/custom.py --config.data.train=RUN/pairs.jsonl "
            "--config.model.layers=2",
            "has its own size",
        ),
        (
            "--config=configs/xsum.py --config.sample.lookahead=2 --config.sample.sampler=ddim",
            "only with sampler=confidence",
        ),
        (
            "--config=configs/xsum.py:arm --config.model.causal_decoder=false",
            "arm needs model.causal_decoder=True",
        ),
        ("--config=configs/msnews.py", "github.com/microsoft/glge"),
        ("--config=configs/msqg.py:small", "github.com/microsoft/glge"),
        ("--config=configs/custom.py", "--config.data.train=FILE"),
        ("--config=configs/custom.py --config.data.train=no.csv", "no.csv does not exist"),
        (
            "--config=configs/custom.py --config.data.train=RUN/pairs.jsonl "
            "--config.model.pretrained=./no",
            "is not a folder",
        ),
        (
            "--mode=eval --model=RUN --config.data.eval=~/no.csv",
            f"{Path.home()}/no.csv does not exist",
        ),
        ("--config=configs/quickstart.py --config.data.eval=RUN/tiny.py", "the name must end in"),
        ("--config=RUN/tiny.py --config.mesh.fsdp=3", "does not divide the 1 devices"),
        ("--config=RUN/tiny.py --config.model.kernels=head", "model.kernels needs a GPU"),
        (
            "--config=RUN/tiny.py --config.model.attention_dropout=0.1 --config.model.kernels=all",
            "has no dropout",
        ),
        ("--config=RUN/tiny.py --workdir=gs://bucket/run", "--workdir must be on a file system"),
        (
            "--mode=export --model=RUN --output=s3://bucket/model",
            "--output must be on a file system",
        ),
        ("--mode=eval --model=gs://bucket/run", "must be on a file system"),
        ("--mode=plan --config=configs/xsum.py --accelerator=t4", "one of: a100, h100, h200"),
        ("--mode=plan --config=configs/xsum.py --devices=0", "--devices must be from 1 to 1024"),
        ("--config=configs/xsum.py --process_id=1", "need --coordinator"),
        (
            "--config=configs/squad.py --config.data.max_source_len=2000 "
            "--config.data.train=RUN/pairs.jsonl "
            "--config.data.eval= --config.data.source={source} --config.data.target={target}",
            "data.max_source_len must be at most 1024",
        ),
        ("--mode=export --model=RUN --output=RUN", "but no jaxdiff export"),
        ("--mode=export --model=RUN --output=o --push_to_hub=name", "as USER/NAME"),
        ("--mode=eval --model=RUN --checkpoint=best", "has a validation loss"),
        ("--mode=compare --runs nowhere", "no results.json in nowhere"),
        ("--mode=eval --model=RUN --config=configs/xsum.py", "--config does not apply"),
        ("--mode=eval --model=nowhere", "no model at nowhere"),
        ("--mode=eval --model=.", "not a jaxdiff workdir"),
        ("--mode=eval --model=RUN --beams=3", "beams does not apply to this model"),
        ("--mode=eval --model=RUN --steps=0", "steps must be at least 1"),
        ("--mode=eval --model=RUN --steps=1e30", "steps must be at most 100,000"),
        ("--mode=eval --model=RUN --steps=1000000000", "steps must be at most 100,000"),
        (
            "--mode=eval --model=RUN --sampler=confidence --patience=99999999999",
            "patience must be at most 100,000",
        ),
        ("--mode=eval --model=RUN --candidates=1000", "candidates must be at most 256"),
        ("--mode=eval --model=RUN --batch_size=1000000000", "batch_size must be at most 65,536"),
        (
            "--mode=eval --model=RUN --config.eval.max_examples=1e30",
            "eval.max_examples must be at most",
        ),
        (
            "--config=RUN/tiny.py --config.train.steps=1000000000000",
            "train.steps must be at most 1,000,000,000",
        ),
        (
            "--config=RUN/tiny.py --config.train.batch_size=1000000000",
            "train.batch_size must be at most 65,536",
        ),
        ("--config=RUN/tiny.py --config.data.encoding=klingon", "data.encoding is 'klingon'"),
        ("--mode=eval --model=RUN --config.model.width=8", "cannot be changed in a trained model"),
        ("--mode=generate --model=RUN --output=o --num_samples=2", "needs sources"),
        (
            "--mode=generate --model=RUN --input=RUN/pairs.jsonl --output=RUN/pairs.jsonl",
            "would overwrite",
        ),
    ],
)
def test_a_mistake_gets_a_short_message(run, capsys, arguments, message):
    with disable_progress_bars():  # A first download may be slow enough to draw one.
        assert main(arguments.replace("RUN", str(run)).split()) == 1
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) <= 3


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs a device that is always full.")
def test_a_full_disk_gets_a_short_message(run, capsys):
    Path("out.jsonl.partial").symlink_to("/dev/full")
    assert (
        main(
            [
                "--mode=generate",
                f"--model={run}",
                f"--input={run}/pairs.jsonl",
                "--output=out.jsonl",
            ]
        )
        == 1
    )
    assert "The disk is full. Free some space" in capsys.readouterr().err
    assert not Path("out.jsonl").exists()


def test_running_out_of_memory_says_what_to_lower(run, capsys, monkeypatch):
    monkeypatch.setattr(sharding, "to_host", lambda *_: jax.numpy.ones(2**50).block_until_ready())
    assert main(["--mode=eval", f"--model={run}", "--output=out"]) == 1
    assert "ran out of memory. For training, lower train.microbatch_size" in capsys.readouterr().err


def test_profile_measures_both_phases_and_leaves_the_run_alone(run, capsys):
    shutil.copytree(run, "copy")
    assert main(["--mode=profile", f"--config={run}/tiny.py", "--workdir=copy", "--repeats=1"]) == 0
    results = json.loads(Path("copy/profile/profile.json").read_text())
    for phase in ("training", "sampling"):
        assert list(Path("copy/profile", phase).rglob("*.xplane.pb"))
        assert all(
            results[phase][name] > 0
            for name in ("tokens_per_second", "model_flops_utilisation", "peak_memory_bytes")
        )
    # A row has from one to three words on each side, and the source its two end tokens.
    assert (
        4
        < results["training"]["tokens_per_second"] / results["training"]["examples_per_second"]
        < 8
    )
    assert "data_wait_seconds" in capsys.readouterr().out
    assert Path("copy/metrics.jsonl").read_text() == (run / "metrics.jsonl").read_text()


def test_fit_does_what_the_command_line_does(run):
    model = jaxdiff.fit(run / "tiny.py", overrides={"eval.max_examples": 8})
    assert (
        read_lines(Path("runs/tiny/predictions.jsonl")) == read_lines(run / "predictions.jsonl")[:8]
    )
    assert model.results["rougeL"] == jaxdiff.load("runs/tiny").results["rougeL"]


@pytest.fixture
def begun_long_ago(run):
    """A workdir of squad.py:small, from a release with other values and fewer keys."""
    folder = shutil.copytree(run, Path("old"))
    settings = settle("configs/squad.py:small", "new", {})[0].to_dict()
    settings["train"] |= {"learning_rate": 8e-3, "steps": 1000}
    del settings["preset"], settings["mesh"], settings["train"]["lora_rank"]
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def test_a_shipped_config_takes_a_workdirs_settings_and_then_the_overrides(begun_long_ago):
    def settled(workdir, **changes):
        train = settle("configs/squad.py:small", workdir, changes)[0].train
        return train.learning_rate, train.steps, train.lora_rank

    assert (settled("new"), settled("old")) == ((1e-3, 200, 16), (8e-3, 1000, 0))
    assert settled("old", **{"train.steps": 250}) == (8e-3, 250, 0)


def test_a_file_that_builds_on_a_preset_resumes_as_it_does_with_its_own_edits(begun_long_ago):
    lines = "from jaxdiff.configs import squad", "def get_config(words):"
    lines += " config = squad.get_config(words)", " config.train.steps = 1200", " return config"
    Path("mine.py").write_text("\n".join(lines))
    train = settle("mine.py:small", "old", {})[0].train
    assert (train.learning_rate, train.steps) == (8e-3, 1200)


def test_another_preset_does_not_adopt_a_workdir(begun_long_ago):
    config, _ = settle("configs/squad.py:small", "old", {})
    (begun_long_ago / "config.json").write_text(json.dumps(config.to_dict()))
    assert settle("configs/squad.py:two_step,small", "old", {})[0].train.steps == 1000
    assert settle("configs/xsum.py:small", "old", {})[0].data.source == "{document}"
    assert settle("configs/squad.py", "old", {})[0].train.steps == 10_000


def test_the_shipped_configs_are_all_listed():
    assert list(NAMES) == SHIPPED


def test_ddim_is_the_first_papers_sampler(run):
    # The model is unsure of sources longer than it has seen, and there the samplers part.
    model, sources = jaxdiff.load(run), [f"{source} {source}" for source, _ in PAIRS]
    texts = [
        model.generate(sources, sampler=name, steps=2) for name in ("ddim", "paper", "confidence")
    ]
    assert texts[0] == texts[1] != texts[2]
    with pytest.raises(jaxdiff.UserError, match="one of: confidence, paper"):
        METHODS["mdm"]().options(sampler="ddim")


def test_a_trained_model_runs_in_another_dtype(run, monkeypatch):
    lowered, advance = [], programs.advance

    def lower_and_advance(*inputs):
        lowered.append(advance.lower(*inputs).as_text())
        return advance(*inputs)

    monkeypatch.setattr(programs, "advance", lower_and_advance)
    Path("in.txt").write_text("red")
    for dtype in ("bfloat16", "float32"):
        flags = ["--input=in.txt", f"--output={dtype}.jsonl", f"--config.model.dtype={dtype}"]
        assert main(["--mode=generate", f"--model={run}", *flags]) == 0
    assert ["bf16" in program for program in lowered] == [True, False]
    assert lowered[1].count("dot_general") == lowered[1].count(
        "HIGHEST, HIGHEST"
    )  # so not TF32 on a GPU


def test_the_papers_sampler_is_had_by_its_name_alone():
    config, _ = settle("configs/squad.py:small", "new", {})
    assert (
        config.sample.lookahead,
        configs.sampler_for(config, {"sampler": "paper"}).options["lookahead"],
    ) == (-1, 0)
    assert (
        settle("configs/squad.py:small", "new", {"sample.sampler": "paper"})[0].sample.lookahead
        == 0
    )


def test_a_folder_with_other_files_of_the_same_names_is_left_alone(run, capsys):
    Path("config.json").write_text("mine")
    assert main([f"--config={run}/tiny.py", "--workdir=."]) == 1
    assert "holds config.json, but no jaxdiff run" in capsys.readouterr().err
    assert Path("config.json").read_text() == "mine"


def test_python_mistakes(run):
    model = jaxdiff.load(run)
    for texts, message in (
        (7, "must be rows"),
        ([7], "Source 1: it is neither"),
        ([{"a": "b"}], "no column"),
    ):
        with pytest.raises(jaxdiff.UserError, match=message):
            model.generate(texts)


@pytest.mark.parametrize("name", [name for name in SHIPPED if name != "drafter"])
def test_every_shipped_config_is_valid(name):
    on_bart = name in ("xsum", "squad", "msnews", "msqg")
    for method in ["two_step", "arm", "mdm"] if on_bart else METHOD_NAMES:
        for words in (method, f"small,{method}"):
            config, _ = load_file(f"configs/{name}.py:{words}")
            held_apart = "task:dates:validation" if config.data.curriculum else ""
            config.data.update(train="task:dates:train", eval=held_apart)
            assert resolution.resolve(config, {}).method_name == method


def test_the_paper_configs_have_the_papers_settings():
    for name, steps in {"xsum": 80_000, "msnews": 20_000, "squad": 10_000, "msqg": 10_000}.items():
        config, _ = load_file(f"configs/{name}.py")
        assert (config.train.steps, config.train.batch_size, config.train.learning_rate) == (
            steps,
            512,
            5e-5,
        )
        assert (config.method.objective, config.model.causal_decoder, config.sample.steps) == (
            "ctc",
            True,
            200,
        )


def test_a_long_run_on_a_cpu_says_so_before_it_starts(run, monkeypatch, warnings):
    monkeypatch.setattr(loop, "run_steps", lambda *_: None)
    config = tiny_settings(
        "two_step", str(run / "pairs.jsonl"), train__steps=10**9, train__batch_size=512
    )
    loop.train(config, Path("long"))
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
assert not sys.modules["logging"].root.handlers
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_file_registers_a_sampler_for_the_command_line(run):
    Path("in.txt").write_text("red green\nblue")
    flags = ["--input=in.txt", "--output=out.jsonl", "--sampler=margin", "--steps=3"]
    assert main(["--mode=generate", f"--config={SAMPLER_EXAMPLE}", f"--model={run}", *flags]) == 0
    texts = jaxdiff.load(run).generate(["red green", "blue"], sampler="margin", steps=3)
    assert [row["prediction"] for row in read_lines(Path("out.jsonl"))] == texts
    assert (
        SAMPLER_EXAMPLE.read_text() in (Path(__file__).parents[2] / "docs/extending.md").read_text()
    )


def test_config_says_where_each_value_came_from_and_writes_nothing(capsys):
    def shown(*flags):
        assert main(["--mode=config", *flags]) == 0
        lines = capsys.readouterr().out.splitlines()
        return {" ".join(line.split()) for line in lines}

    Path("mine.py").write_text(
        "from jaxdiff.configs import quickstart\n"
        "def get_config(words):\n"
        "    config = quickstart.get_config(words)\n"
        "    config.train.update(steps=11, log_every=3, lora_rank=4)\n"
        "    return config\n"
    )
    assert shown(
        "--config=mine.py", "--config.train.steps=12", "--config.data.max_target_len=0"
    ) > {
        "seed = 0 # default",
        "preset = 'quickstart' # preset",
        "train.log_every = 3 # config file",
        "train.steps = 12 # flag",
        "train.lora_rank = 0 # derived",
        "data.max_target_len = 128 # at most this, from the rows",
    }
    assert [path.name for path in Path().iterdir()] == ["mine.py"]
