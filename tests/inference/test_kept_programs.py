"""What one process leaves for the next: it must never serve other code, or other weights."""

import dataclasses
import shutil

import pytest
import stock_models

import jaxdiff
from jaxdiff.inference import executables
from jaxdiff.sampling.left_to_right import LeftToRight
from jaxdiff.utils import memo

WORDS = [f"w{number}" for number in range(30)]


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXDIFF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(memo, "is_on", lambda: True)
    return tmp_path / "cache/programs"


def test_a_value_is_computed_once_unless_its_file_or_the_code_has_changed(folder, monkeypatch):
    values = iter(range(9))
    assert [memo.kept(key, values.__next__) for key in "aab"] == [0, 0, 1]
    for path in folder.glob("[!.]*"):
        path.write_bytes(path.read_bytes()[:-3])
    assert [memo.kept("a", values.__next__) for _ in range(2)] == [2, 2]
    monkeypatch.setattr(memo, "_code_version", lambda: "edited")
    assert memo.kept("a", values.__next__) == 3
    shutil.rmtree(folder)
    folder.touch()  # Nothing can be written there.
    assert [memo.kept("a", values.__next__) for _ in range(2)] == [4, 5]


def test_nothing_is_kept_of_a_users_class():
    class Mine(LeftToRight):
        pass

    assert memo.described((1, LeftToRight())) != memo.described((1, LeftToRight(min_length=1)))
    assert memo.described((1, Mine())) is None
    assert memo.described(dataclasses.replace(LeftToRight(), steps=len)) is None


def test_a_kept_program_is_not_traced_again_and_reads_the_weights_at_hand(tmp_path, monkeypatch):
    def texts(seed):
        network, _ = stock_models.save_language_model(tmp_path / str(seed), "gpt2", WORDS)
        network.transformer.ln_f.weight.data *= 1 - 2 * seed
        network.save_pretrained(tmp_path / str(seed), max_shard_size="8kB")
        options = {"max_new_tokens": 6, "temperature": 0.05, "seed": 0, "sampler": "plain"}
        return jaxdiff.load(tmp_path / str(seed)).generate(["w1 w2 w3", "w4"], **options)

    first = texts(0)
    executables._compiled.cache_clear()
    monkeypatch.setattr(executables, "_lower", lambda *_: pytest.fail("It was traced."))
    assert texts(0) == first
    with_other_weights = texts(1)
    monkeypatch.setattr(memo, "is_on", lambda: False)
    assert with_other_weights == texts(1) != first
