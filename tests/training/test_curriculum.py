"""Easier rows for the first steps."""

import shutil

import pytest
from helpers import PAIRS, assert_same_run, read_lines, tiny_config, write_pairs

import jaxdiff
from jaxdiff import UserError
from jaxdiff.training.run_settings import settle

SHORT = [pair for pair in PAIRS if " " not in pair[0]]


def test_the_first_steps_read_the_curriculum_and_a_run_resumes_within_it(tmp_path):
    data, short = write_pairs(tmp_path / "all.jsonl"), write_pairs(tmp_path / "short.jsonl", SHORT)
    changes = {
        "data__curriculum": short,
        "train__curriculum_steps": 6,
        "train__keep_checkpoints": 2,
    }
    config = tiny_config("arm", data, train__checkpoint_every=5, **changes)
    jaxdiff.fit(config, tmp_path / "whole")
    alone = tiny_config("arm", short, data__tokenizer=str(tmp_path / "whole"))
    jaxdiff.fit(alone, tmp_path / "alone")
    losses, of_short_rows = (
        [line["loss"] for line in read_lines(tmp_path / name / "metrics.jsonl")]
        for name in ("whole", "alone")
    )
    assert losses[:6] == pytest.approx(of_short_rows[:6], rel=1e-4)
    assert losses[6] > 1.5 * of_short_rows[6]

    parts = shutil.copytree(tmp_path / "whole", tmp_path / "parts")
    shutil.rmtree(parts / "checkpoints/10")
    jaxdiff.fit(config, parts)
    assert_same_run(tmp_path / "whole", parts)

    write_pairs(tmp_path / "short.jsonl", SHORT[1:])
    with pytest.raises(UserError, match=r"data\.curriculum has other rows"):
        jaxdiff.fit(config, parts)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.curriculum": "task:dates:train"}, "for how many steps"),
        ({"train.curriculum_steps": 5}, "would do nothing"),
        (
            {"data.curriculum": "task:dates:train", "train.curriculum_steps": 5, "data.eval": ""},
            "needs a data.eval",
        ),
    ],
)
def test_half_a_curriculum_is_refused(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        settle("configs/quickstart.py", tmp_path, changes)


def test_a_presets_curriculum_does_not_outlive_its_data(tmp_path):
    changes = {"data.train": write_pairs(tmp_path / "pairs.jsonl")}
    assert settle("configs/star_hard.py:small", tmp_path, {})[0].data.curriculum
    assert not settle("configs/star_hard.py:small", tmp_path, changes)[0].data.curriculum
