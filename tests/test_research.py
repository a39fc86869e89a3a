"""Methods and networks from a file of one's own, and the first release's whole interface."""

import dataclasses
import json
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import EXAMPLE, write_pairs

import jaxdiff
from jaxdiff import networks, research
from jaxdiff.main import main
from jaxdiff.networks import NETWORKS
from jaxdiff.sampling.base import Conditioned
from jaxdiff.sampling.options import choose_sampler, default_options

ROOT = Path(__file__).parents[1]
OWN_NETWORK = ROOT / "tests/own_network.py"


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def brief_run():
    data = write_pairs(Path("pairs.jsonl"))
    changes = {"train.steps": 2, "train.validation_examples": 0, "eval.replays": 0}
    return changes | {"data.train": data, "data.eval": data, "model.layers": 1, "model.width": 16}


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 80


def test_the_docs_list_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/interface.md").read_text()))
    assert set(research.__all__) - listed == set()


def test_a_method_of_ones_own_reopens_once_its_file_is_named(monkeypatch, capsys):
    flags = [f"--config.{key}={value}" for key, value in brief_run().items()]
    assert main([f"--config={EXAMPLE}", "--config.method.least_masked=0.5", *flags]) == 0
    model = jaxdiff.load("runs/mask_predict")
    model.export("export")
    assert model.settings.method.least_masked == 0.5
    assert not Path("export/custom_generate").exists()  # That sampler is for other methods.

    Path("in.txt").write_text("red")
    for folder in ("runs/mask_predict", "export"):
        monkeypatch.delitem(research.METHODS, "mask_predict")
        generate = ["--mode=generate", f"--model={folder}", "--input=in.txt", "--output=out.json"]
        assert main(generate) == 1
        assert "'mask_predict' is not registered. Import the file" in capsys.readouterr().err
        assert main([*generate, f"--config={EXAMPLE}"]) == 0
        [row] = json.loads(Path("out.json").read_text())
        assert [row["prediction"]] == model.generate(["red"])


def test_a_network_of_ones_own_trains_exports_and_takes_adapters(monkeypatch):
    model = jaxdiff.fit(f"{OWN_NETWORK}:mdm", "first", brief_run() | {"sample.steps": 2})
    vocabulary = model.tokenizer.vocabulary
    assert model.loaded.encoder().sources(["red"]) == [
        [*model.tokenizer.encode(["red"])[0], vocabulary.eos]
    ]
    assert model.loaded.metadata.task.decoder_start == vocabulary.pad
    model.export("export")
    processor = json.loads(Path("export/tokenizer.json").read_text())["post_processor"]
    assert [next(iter(piece)) for piece in processor["single"]] == ["Sequence", "SpecialToken"]

    changes = {"model.pretrained": "export", "train.lora_rank": 2, "sample.steps": 2}
    adapted = jaxdiff.fit("configs/quickstart.py:mdm", "second", brief_run() | changes)
    moved = {
        name for name, x in adapted.params.items() if not np.array_equal(x, model.params[name])
    }
    assert moved == {"mixer.out.kernel", "mixer.out.bias"}
    assert json.loads(Path("second/config.json").read_text())["model"]["network"] == "one_layer"

    monkeypatch.delitem(NETWORKS, "one_layer")
    with pytest.raises(jaxdiff.UserError, match="network 'one_layer' is not registered"):
        jaxdiff.load("second")


@pytest.mark.parametrize(
    ("stacks", "message"),
    [((), "names no layer_stacks"), (("layers",), "no linear layers in layers")],
)
def test_a_network_is_never_fine_tuned_in_full_for_want_of_adapters(stacks, message):
    spec_class = type(
        "Misnamed", (runpy.run_path(OWN_NETWORK)["OneLayerSpec"],), {"layer_stacks": stacks}
    )
    with pytest.raises(jaxdiff.UserError, match=message):
        networks.initial_params(
            spec_class(9, 4, 1, False, False, False, lora_rank=2), jax.random.key(0)
        )


def test_what_cannot_be_a_method_is_refused():
    arm = research.METHODS["arm"]
    no_steps = dataclasses.make_dataclass("Options", [], frozen=True)
    for name, method, message in [
        ("arm", arm, "has its own method arm"),
        ("my method", arm, "cannot be called"),
        ("mine", object, "lacks `title`"),
        ("mine", type("Plain", (arm,), {}), "must be a @dataclass"),
        (
            "mine",
            dataclasses.make_dataclass("A", [("x", tuple, ())], bases=(arm,), frozen=True),
            "x needs a default",
        ),
        (
            "mine",
            dataclasses.make_dataclass(
                "B", [], bases=(arm,), namespace={"options": no_steps}, frozen=True
            ),
            "need a field `steps`",
        ),
    ]:
        with pytest.raises(jaxdiff.UserError, match=message):
            research.register_method(name)(method)
    assert "mine" not in research.METHODS


def test_a_subclass_of_our_method_samples_with_its_own_sampler():
    @dataclasses.dataclass(frozen=True)
    class Mine(research.METHODS["mdm"]):
        def sampler(self, task, net, prompt, options):
            return options.steps

    chosen = choose_sampler(Mine(), default_options(Mine()), {"steps": 3}).sampler
    assert chosen.bind(Conditioned(Mine(), None, None, None, None)) == 3


def test_a_program_for_the_first_release_runs_unchanged():
    runpy.run_path(str(ROOT / "tests/first_release_program.py"), run_name="__main__")
    assert jaxdiff.load("again").step == 2
