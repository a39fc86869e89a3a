"""The table in docs/features.md. Each cell is run on a tiny model."""

import runpy
from pathlib import Path

import jax
import published_models
import pytest
import stock_models
from helpers import SAMPLER_EXAMPLE
from lm_eval.api.instance import Instance
from servers import serving

import jaxdiff
from jaxdiff import config as configs
from jaxdiff.errors import UserError
from jaxdiff.harness import JaxdiffLM

PAGE = Path(__file__).parents[1] / "docs/features.md"
SOURCE, TARGET = "w1 w2 w3", "w3 w2 w1"
MESSAGES = [{"role": "user", "content": SOURCE}]
Margin = runpy.run_path(SAMPLER_EXAMPLE)["Margin"]


def trained(pretrained, folder, method, changes):
    config = configs.defaults(method)
    edits = {"model.pretrained": str(pretrained), "train.steps": 1, "train.batch_size": 2}
    edits |= {"train.validation_examples": 0, "train.length_buckets": 1, "eval.replays": 0}
    edits |= {"data.max_source_len": 16, "data.max_target_len": 8, "eval.batch_size": 1}
    rows = [(SOURCE, TARGET), (TARGET, SOURCE)]
    return jaxdiff.fit(config, folder, edits | changes, train=rows, eval=rows[:1])


def saved(folder, family):
    if family == "llada":
        return published_models.FOLDER / family
    stock_models.save_language_model(folder, family, chat=family == "llama")
    return folder


# The pretrained model, the method, its settings, and whether it is trained before it is used.
KINDS = {
    "Stock decoder": ("llama", "arm", {}, False),
    "Stock encoder-decoder": ("t5", "arm", {}, False),
    "Published diffusion": ("llada", "mdm", {}, False),
    "`arm`": ("llama", "arm", {}, True),
    "`two_step`": ("llama", "two_step", {"method.objective": "cross_entropy"}, True),
    "`mdm`": ("llama", "mdm", {}, True),
    "`mdm` in blocks": ("llama", "mdm", {"method.block_size": 4}, True),
    "`ilm`": ("llama", "ilm", {"seed": 2, "sample.greedy": True}, True),
    "`dilm_s`": ("llama", "dilm_s", {}, True),
    "`dilm_m`": ("llama", "dilm_m", {}, True),
    "`edit`": ("llama", "edit", {}, True),
}


def written(model, source=SOURCE, **options):
    return model.generate(source, seed=0, batch_size=1, **options)


def chat(model, _):
    assert written(model, MESSAGES) == written(model)


def stream(model, _):
    *_, last = model.stream(SOURCE, seed=0)
    assert last == written(model)


def stop(model, _):
    text = written(model)
    assert written(model, stop=text[-1]) == text.partition(text[-1])[0]


def score(model, _):
    assert 0 < model.score(TARGET, SOURCE, draws=4).nll < float("inf")


def own_sampler(model, _):
    assert written(model, sampler=Margin(steps=2)).sampler == "margin"


def int8(model, _):
    assert written(model, quantize="int8").finish_reason
    packed = jax.tree.leaves(model.loaded.packed("int8"), is_leaf=lambda x: hasattr(x, "dtype"))
    assert any(x.dtype == "int8" for x in packed)


def serve(model, _):
    with serving(model, batch_size=1, max_prompt_tokens=48) as server:
        _, reply = server.ask("/v1/generate", {"messages": MESSAGES, "seed": 0})
    assert reply["text"] == written(model)


def tune(model, folder):
    method = model.settings.to_dict()["method"]
    changes = {f"method.{key}": x for key, x in method.items() if key != "name"}
    changes |= {"sample.sampler": model.settings.sample.sampler, "data.max_source_len": 32}
    tuned = trained(model.loaded.folder, folder / "tuned", method["name"], changes)
    moved = [abs(tuned.params[name] - x).max() for name, x in model.params.items()]
    assert 0 < max(moved) < 0.01  # It began from these weights, and took a step.


def export(model, folder):
    model.export(folder / "export")
    assert written(jaxdiff.load(folder / "export")) == written(model)


def harness(model, _):
    def until(*stops):
        asked = Instance("generate_until", {}, (SOURCE, {"until": [*stops], "max_gen_toks": 6}), 0)
        return JaxdiffLM(model, batch_size=1).generate_until([asked])[0]

    text = until()
    assert until(text[-1]) == text.partition(text[-1])[0]


FEATURES = [chat, stream, stop, score, own_sampler, int8, serve, tune, export, harness]
# The words of a refusal, and the table's name for its reason.
REASONS = {
    "has no likelihood": "no likelihood",
    "writes on a canvas": "no masks",
    "edits its sources": "no end to cut",
}


def cell(feature, model, folder):
    try:
        feature(model, folder)
    except UserError as error:
        return next((REASONS[words] for words in REASONS if words in str(error)), str(error))
    return "yes"


@pytest.mark.parametrize("kind", KINDS)
def test_the_table_has_the_row_that_this_kind_gives(tmp_path, kind):
    family, method, changes, is_trained = KINDS[kind]
    base = saved(tmp_path / "base", family)
    model = trained(base, tmp_path / "run", method, changes) if is_trained else jaxdiff.load(base)
    cells = [kind, *(cell(feature, model, tmp_path) for feature in FEATURES)]
    [row] = [line for line in PAGE.read_text().splitlines() if line.startswith(f"| {kind} |")]
    assert row.strip("| ").split(" | ") == cells
