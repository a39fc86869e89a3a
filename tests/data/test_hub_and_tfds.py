"""The Hub's and TFDS's own loading calls, on small local data sets."""

import json
import types

import pytest

from jaxdiff import UserError
from jaxdiff.data import hub_and_tfds, locations
from jaxdiff.data.examples import read_examples

ROWS = [
    {"context": f"Café {n}.", "question": f"Q{n}?", "answers": {"text": [f"{n}", "other"]}}
    for n in range(3)
]
EXPECTED = [(f"{n} [SEP] Café {n}.", f"Q{n}?") for n in range(3)]


def read(location):
    return list(read_examples(location, "{answer} [SEP] {context}", "{question}"))


def test_hub(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "validation.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    assert read(f"hf:{tmp_path}:validation") == EXPECTED
    assert read(f"hf:{tmp_path}:default:validation[1:]") == EXPECTED[1:]
    version = locations.version(f"hf:{tmp_path}:validation")
    (tmp_path / "validation.jsonl").write_text(json.dumps(ROWS[0]))
    assert locations.version(f"hf:{tmp_path}:validation") != version
    with pytest.raises(UserError, match=r"could not be loaded: .*nowhere"):
        read(f"hf:{tmp_path}:nowhere")


def test_a_hub_name_may_have_a_revision_and_a_subset(monkeypatch):
    import datasets

    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: [(args, kwargs)])
    [call] = hub_and_tfds.catalogue_rows("hf:a/b@refs/convert/parquet:3.0.0:train[:-5]")
    assert call == (("a/b", "3.0.0"), {"split": "train[:-5]", "revision": "refs/convert/parquet"})
    with pytest.raises(UserError, match="hf:NAME:SPLIT"):
        read("hf:a/b")


def test_the_first_rows_of_a_hub_split_need_only_its_first_shard_and_only_once(
    tmp_path, monkeypatch
):
    import datasets

    (tmp_path / "train-0.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (tmp_path / "train-1.jsonl").write_text("A shard that cannot be read.")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda _, *args, load=datasets.load_dataset, **kwargs: load(str(tmp_path), *args, **kwargs),
    )
    assert read("hf:someone/rows:train[1:3]") == EXPECTED[1:]
    (tmp_path / "train-0.jsonl").unlink()
    assert read("hf:someone/rows:train[1:3]") == EXPECTED[1:]


def test_a_new_commit_on_the_hub_is_read_anew_and_the_last_one_serves_offline(monkeypatch):
    import datasets

    location, hub = "hf:someone/changing:train[:1]", types.SimpleNamespace(sha="a", rows=ROWS)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.dataset_info", lambda *_, **__: hub)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: hub.rows)
    first = locations.version(location)
    assert read(location) == EXPECTED[:1]
    hub.sha, hub.rows = "b", ROWS[1:]
    second = locations.version(location)
    assert (read(location), second != first) == (EXPECTED[1:2], True)
    monkeypatch.setattr("huggingface_hub.dataset_info", None)
    assert locations.version(location) == second


def test_tfds(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    class TinyQuestions(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            text = tfds.features.Text
            features = {
                "context": text(),
                "question": text(),
                "answers": tfds.features.Sequence({"text": text()}),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from enumerate(ROWS)

    assert sorted(read("tfds:tiny_questions:1.0.0:train")) == EXPECTED
    first = locations.version("tfds:tiny_questions:train")
    assert locations.version("tfds:tiny_questions:train") == first
    TinyQuestions.VERSION = tfds.core.Version("2.0.0")
    TinyQuestions().download_and_prepare(file_format="array_record")
    assert locations.version("tfds:tiny_questions:train") != first
