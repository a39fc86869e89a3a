"""Validation during training, TensorBoard, the report, replays and comparisons."""

import html
import json
import os
import re
import shutil
import subprocess
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    PAIRS,
    Stub,
    batch_of,
    config_file,
    keys_for,
    read_lines,
    tiny_settings,
    write_pairs,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray

from jaxdiff.data.tokenizer import Tokenizer, learn_backend
from jaxdiff.evaluation.repetition import doubled_words
from jaxdiff.inference.replays import frames, verified_frames
from jaxdiff.main import main
from jaxdiff.methods import METHODS
from jaxdiff.report import comparison
from jaxdiff.types import Aligned, Task, Vocabulary

HOSTILE = "</script><script>document.title='taken'</script>"
ROWS = [("red", f"{HOSTILE} [bold]RED")] * 10 + PAIRS[1:]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "a $b$ <i>"
    folder.mkdir()
    changes = {
        "train__validation_examples": 9,
        "eval__replays": 2,
        "method__objective": "cross_entropy",
    }
    data = write_pairs(folder / "pairs.jsonl", ROWS)
    config = tiny_settings(
        "two_step", data, train__steps=100, train__checkpoint_every=50, **changes
    )
    assert main([config_file(folder / "tiny.py", config), f"--workdir={folder}"]) == 0
    assert read_lines(folder / "predictions.jsonl")[0]["prediction"] == ROWS[0][1]
    return folder


def test_tensorboard_gets_the_curves_and_sample_text(run):
    events = EventAccumulator(str(run / "tensorboard"), size_guidance={"tensors": 0}).Reload()

    def logged(tag):
        return {
            event.step: make_ndarray(event.tensor_proto).item() for event in events.Tensors(tag)
        }

    for group, name, key in (
        ("training", "metrics", "loss"),
        ("validation", "validation", "path_ratio"),
    ):
        expected = {line["step"]: line[key] for line in read_lines(run / f"{name}.jsonl")}
        assert logged(f"{group}/{key}") == pytest.approx(expected)
    shown = markdown_to_safe_html(logged("samples/1")[100])
    assert ("<script" in shown, f"prediction: {ROWS[0][1]}" in html.unescape(shown)) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    "name", [name for name, method in METHODS.items() if isinstance(method(), Aligned)]
)
def test_a_network_that_trusts_its_input_loses_more_on_its_own_path(name):
    """It writes token 4, unless it has read a 5. The gold text is all 5."""
    method = METHODS[name](**({"objective": "cross_entropy"} if name == "two_step" else {}))
    task, batch = Task(Vocabulary(6, 0, 1, 2, mask=3), 8, 8, 8.0), batch_of([[5] * 8] * 64, 8)

    def losses(trusting):
        def function(tokens, _):
            return 5 * jax.nn.one_hot(4 + trusting * (jnp.cumsum(tokens.ids == 5, axis=1) > 0), 7)

        return method.path_losses(task, Stub(function, 6), batch, keys_for(64))

    run = jax.jit(losses)
    (own, gold), blind = run(1), run(0)
    np.testing.assert_allclose(blind[0], blind[1])
    np.testing.assert_allclose(own, blind[0])
    assert gold.mean() < 0.75 * own.mean()


def test_frames_show_masks_new_tokens_and_whole_characters():
    tokenizer = Tokenizer(learn_backend("bpe", ["the cat sat"], 300), ["mask"])
    (the, cat, sat), face, mask = (
        *tokenizer.encode(["the cat sat", "🙂"]),
        tokenizer.vocabulary.mask,
    )
    drafts = [[mask] * 3, [mask] * 3, [mask, cat, tokenizer.vocabulary.pad], [the, cat, mask]]
    shown = frames(tokenizer, drafts, [the, cat, *face, sat])
    assert [frame.step for frame in shown] == [0, 2, 3, 4]
    assert shown[2].pieces == [("the", "new"), (" cat", "old"), ("", "mask")]
    assert "".join(text for text, kind in shown[3].pieces if kind == "new") == " 🙂 sat"


def test_the_report_needs_no_other_file_and_keeps_text_as_text(run):
    page, results = (
        (run / "report.html").read_text(),
        json.loads((run / "results.json").read_text()),
    )
    assert (page.count("<script"), page.count("</script"), page.count("<svg"), "<i>" in page) == (
        1,
        1,
        3,
        False,
    )
    assert HOSTILE in html.unescape(page)
    assert "{:.2f} to {:.2f}".format(*results["intervals"]["rougeL"]) in page
    assert set(re.findall(r'(?:src|href)="([^#"][^"]*)', page)) == {"data:,"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="It needs chromium on the PATH.")
def test_the_slider_works_in_a_browser(run, tmp_path):
    probe = """<script>
    const slider = document.querySelector("input");
    const draft = document.querySelector(".draft"), seen = [document.title];
    for (const value of [0, slider.max]) {
      slider.value = value;
      slider.dispatchEvent(new Event("input"));
      seen.push([draft.querySelectorAll(".mask").length, draft.textContent.trim()]);
    }
    document.body.textContent = JSON.stringify(seen);
    </script>"""
    (tmp_path / "page.html").write_text(
        (run / "report.html").read_text().replace("</body>", probe + "</body>")
    )
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    arguments = [
        f"--{flag}"
        for flag in (
            *flags.split(),
            f"user-data-dir={tmp_path}",
            "host-resolver-rules=MAP * ~NOTFOUND",
        )
    ]
    page = subprocess.check_output(
        ["chromium", *arguments, (tmp_path / "page.html").as_uri()], text=True, timeout=120
    )
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", page, re.DOTALL)[1]))
    assert seen == [f"{run.name} · jaxdiff", [8, ""], [0, ROWS[0][1]]]


def test_the_terminal_replays_from_masks_to_the_prediction(run, tmp_path, capsys):
    (tmp_path / "in.txt").write_text("red\nblue \x1b[2J")
    assert main(["--mode=replay", f"--model={run}", f"--input={tmp_path}/in.txt"]) == 0
    output = capsys.readouterr().out
    lines = output.strip().split("\n\n")[0].splitlines()
    assert (lines[1].split()[2:], lines[-1].split(":", 1)[1].strip()) == (["_"] * 8, ROWS[0][1])
    assert "\x1b" not in output


def test_a_comparison_names_each_sampler_and_says_where_the_data_differs(run, tmp_path, capsys):
    results, first = json.loads((run / "results.json").read_text()), tmp_path / "$a$ <b>[red]"
    for folder, sample, changes in (
        (first, {"steps": 8, "sampler": "confidence"}, {"passes": 2.5}),
        (first / "steps-2", {"steps": 2, "sampler": "confidence"}, {"passes": 2, "rougeL": 12.5}),
        (tmp_path / "z", {"steps": 0, "sampler": "plain"}, {"passes": 7, "examples": 3}),
    ):
        folder.mkdir()
        (folder / "results.json").write_text(json.dumps(results | changes | {"sample": sample}))
        (folder / "timing.json").write_text((run / "timing.json").read_text())
    folders = str(first), str(tmp_path / "z")
    assert main(["--mode=compare", "--runs", *folders, f"--output={tmp_path}/all.html"]) == 0
    lines, page = capsys.readouterr().out.splitlines(), (tmp_path / "all.html").read_text()
    cells = [re.split(r"\s{2,}", line)[2:6] for line in lines[1:4]]
    assert [(sampler, steps, passes) for sampler, steps, _, passes in cells] == [
        ("confidence", "2", "2.00"),
        ("confidence", "8", "2.50"),
        ("plain (left to right)", "any", "7.00"),
    ]
    assert "12.50" in lines[1]
    assert "not scored on the same data" in page
    assert "<b>[red]" not in page
    plots = 2 * 8  # each score, against the passes and against the time
    assert page.count("<svg") == page.count("$a$ &lt;b&gt;[red]: confidence") == plots


def test_a_comparison_plots_the_passes_that_were_taken(monkeypatch):
    monkeypatch.setattr(comparison, "line_plot", lambda *arguments: arguments[2:])
    entries = [
        comparison.Entry("", name, {"method": "two_step", "sample": sample, "passes": 2, "chrf": 9})
        for name, sample in (("a", {"steps": 8}), ("b", {"steps": 2, "sampler": "verified"}))
    ]
    series, levels = comparison.plot(entries, "chrf", "passes")
    assert ([points[0][:2] for points in series.values()], levels) == ([(2, 9), (2, 9)], {"b"})


def test_results_hold_the_mean_passes_and_the_share_of_doubled_words(run):
    results = json.loads((run / "results.json").read_text())
    rows = [json.loads(line) for line in (run / "predictions.jsonl").read_text().splitlines()]
    assert results["passes"] == sum(row["passes"] for row in rows) / len(rows)
    assert results["doubled_words"] == doubled_words([row["prediction"] for row in rows]).value
    texts = ["The the end", "it ended ended.", "a , , b", "that, then that", "10 1.0", ""]
    assert doubled_words(texts).value == 50


def test_a_replay_of_verified_decoding_shows_what_became_of_each_draft():
    spelling = types.SimpleNamespace(pieces=lambda ids: [chr(token) for token in ids])
    read, output = ([*map(ord, text)] for text in ("abxy", "abcde"))
    frames = verified_frames(spelling, [read, output], output)
    shown = [[f"{piece.kind} {piece.text}" for piece in frame.pieces] for frame in frames]
    assert shown[0] == ["accepted a", "accepted b", "rejected xy", "new c"]
    assert shown[1] == ["old a", "old b", "old c", "accepted d", "accepted e"]
