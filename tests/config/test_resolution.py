"""From a config and overrides to settings."""

from pathlib import Path

import pytest
import stock_models
from helpers import METHOD_NAMES, tiny_settings, write_pairs

from jaxdiff import UserError
from jaxdiff import config as configs
from jaxdiff import configs as shipped
from jaxdiff.config import resolution
from jaxdiff.config.files import load_file
from jaxdiff.training.run_settings import settle

STARS = "configs/star_easy.py:dilm_s,small"


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_settings_are_hashable_and_come_back_from_their_file(name):
    settings = tiny_settings(name, write_pairs(Path("a.jsonl")))
    assert {configs.freeze(configs.from_dict(settings.to_dict()))} == {settings}


@pytest.mark.parametrize(
    ("config", "overrides", "condition"),
    [
        (STARS, {"method.sigma_min": 2}, "method.schedule='geometric'"),
        (STARS, {"method.schedule": "geometric", "method.power": 3}, "method.schedule='power'"),
        (STARS, {"eval.judge": "someone/judge"}, "without a data.source"),
        (STARS, {"data.window.column": "context"}, "data.window.words above 0"),
        ("configs/xsum.py", {"data.vocabulary_size": 500}, "a tokenizer that is learned"),
        ("configs/lm1b.py", {"eval.meteor": True}, "with a data.source"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(config, overrides, condition):
    with pytest.raises(
        UserError, match=f"{list(overrides)[-1]}=.* would do nothing: .*{condition}"
    ):
        settle(config, "run", overrides)


def test_a_key_is_taken_where_it_applies_or_asks_for_nothing():
    geometric = {"method.schedule": "geometric"}  # It leaves the preset's total_noise idle.
    assert settle(STARS, "run", geometric | {"method.sigma_min": 2})[0].method.sigma_min == 2
    assert settle(STARS, "run", {"eval.judge": "", "method.sigma_min": 5})[0].eval.judge == ""
    assert settle(STARS, "run", {"method.sigma_min": 3})[0].method.sigma_min == 3  # the preset's


def test_a_file_of_ones_own_answers_for_its_own_keys_only():
    start = "from jaxdiff.configs import star_easy\ndef get_config(words):\n"
    start += " config = star_easy.get_config('dilm_s')\n {}\n return config"
    Path("inherits.py").write_text(start.format("pass"))
    Path("sets.py").write_text(start.format("config.method.sigma_min = 2"))
    assert settle("inherits.py", "run", {})[0].method.sigma_min == 3
    assert settle("sets.py", "run", {"method.schedule": "geometric"})[0].method.sigma_min == 2
    with pytest.raises(UserError, match=r"sigma_min=2\.0 would do nothing"):
        settle("sets.py", "run", {})


def test_a_run_that_began_with_an_idle_key_resumes_with_it():
    config = configs.thaw(settle(STARS, "run", {})[0])
    config.method.sigma_min = 2.0
    saved = configs.freeze(config)
    assert resolution.resolve(config, {"method.sigma_min": 2}, saved) == saved


@pytest.mark.parametrize(
    ("overrides", "sampler"),
    [
        ({}, "verified"),
        ({"sample.steps": 8}, "confidence"),
        ({"sample.threshold": 0.9}, "confidence"),
        ({"sample.sampler": "paper", "sample.steps": 8}, "paper"),
        ({"method.objective": "ctc"}, "confidence"),
        ({"model.causal_decoder": False}, "confidence"),
    ],
)
def test_a_small_preset_verifies_unless_it_is_asked_for_a_canvas(overrides, sampler):
    config, _ = load_file("configs/custom.py:small")
    settings = resolution.resolve(config, overrides, needs_data=False)
    assert settings.sample.sampler == sampler
    assert configs.sampler_for(settings, {"steps": 4}).options["sampler"] != "verified"


@pytest.mark.parametrize("edit", [{"steps": 200}, {"lookahead": 2}, {"steps": 8}])
def test_a_config_file_that_edits_a_small_presets_canvas_gets_the_confidence_sampler(edit):
    config, _ = load_file("configs/custom.py:small")
    config.sample.update(edit)
    assert resolution.resolve(config, {}, needs_data=False).sample.sampler == "confidence"


@pytest.mark.parametrize("name", ["xsum", "msnews", "squad", "msqg"])
def test_the_papers_tasks_run_its_loss_on_the_canvas_and_paper_keeps_its_recipe(name):
    def resolved(words, **overrides):
        return resolution.resolve(
            load_file(f"configs/{name}.py:{words}")[0], overrides, None, False
        )

    small = resolved("small")
    assert (small.method.own_prediction, small.sample.sampler) == ("linear", "jacobi")
    assert resolved("small", **{"sample.sampler": "verified"}).sample.sampler == "verified"
    assert resolved("small", **{"method.objective": "ctc"}).sample.sampler == "confidence"

    published = {"objective": "ctc", "own_prediction": "linear", "shifted": False}
    published |= {"final_mask_rate": 0.005, "replace_probability": 0.1, "draft_masks": 0}
    for words in ("paper", "paper,small"):
        paper = resolved(words)
        assert published.items() <= paper.to_dict()["method"].items()
        assert (paper.sample.sampler, paper.model.causal_decoder) == ("ddim", True)
    assert (resolved("paper").data.max_target_len, resolved("paper").sample.steps) == (128, 200)


@pytest.mark.parametrize("config", ["squad.py:paper,mdm", "custom.py:paper", "star_easy.py:paper"])
def test_paper_is_refused_where_it_would_mean_nothing(config):
    with pytest.raises(UserError, match="paper"):
        load_file(f"configs/{config}")


@pytest.mark.parametrize(
    ("words", "kind"),
    [("custom.py:arm,small", "llama"), ("custom.py:dilm_m,small", "roberta")],
)
def test_a_comment_in_a_copy_of_a_preset_changes_no_setting(words, kind):
    name, words = words.split(":")
    if kind == "llama":
        stock_models.save_language_model(Path("model"), kind)
    else:
        stock_models.save_masked_lm(Path("model"), kind, ["red"])
    original = Path(shipped.__file__).with_name(name)
    Path("mine.py").write_text(original.read_text() + "# A comment.\n")
    overrides = {"model.pretrained": "model", "data.train": write_pairs(Path("a.jsonl"))}
    settings, _ = settle(f"configs/{name}:{words}", "run", overrides)
    assert settle(f"mine.py:{words}", "run", overrides)[0] == settings
    unsuited = resolution.resolve(load_file(f"mine.py:{words}")[0], overrides)
    assert (unsuited.method, unsuited.train) != (settings.method, settings.train)


@pytest.mark.parametrize("name", ["custom.py:arm", "custom_gpt2.py:arm", "infill.py:dilm_m"])
def test_a_small_preset_without_adapters_has_a_full_fine_tunes_settings(name):
    def train(config, overrides):
        found = settle(config, "run", overrides, needs_data=False)[0].train
        return found.lora_rank, found.learning_rate, found.freeze_embeddings

    full, off = train(f"configs/{name}", {}), {"train.lora_rank": "0"}
    edited, _ = load_file(f"configs/{name},small")
    assert train(edited, {})[:2] == (16, 1e-3)
    assert train(edited, off) == full
    assert train(edited, off | {"train.learning_rate": 1e-3}) == (0, 1e-3, False)
    edited.train.lora_rank = 0
    assert train(edited, {}) == full
