"""That the benchmark still runs against the package. No time is checked."""

import pytest

from benchmarks import ours, peer
from benchmarks.run import Check
from benchmarks.workload import LM1B, Workload, squad_rows

WORK = Workload(False, "tiny", 1, *squad_rows(None))


def test_both_sides_sample_and_train():
    sources = WORK.typical_sources(2)
    assert len(sources[0]) < 171 < len(sources[1])
    assert (
        ours.sampling(WORK, sources, [(0, 2)])["seconds"][0].keys()
        == peer.sampling(WORK, sources, [2])["seconds"].keys()
    )
    assert ours.left_to_right(WORK, sources, [4]).keys() == peer.left_to_right(WORK, sources, [4]).keys()
    assert ours.training(WORK, 2, {"train.length_buckets": 1}).keys() > peer.training(WORK, 2).keys()


def test_scripted_insertion_grows_texts_of_lm1bs_lengths():
    assert ours.insertion_sampling(WORK, full_width=True)["mean_length"] == pytest.approx(
        sum(LM1B) / len(LM1B), rel=0.1
    )


def test_a_figure_that_is_not_a_number_misses_its_target():
    assert [Check("", value, least=2).met for value in (1, 2, float("nan"))] == [False, True, False]
