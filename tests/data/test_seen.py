"""What the cache keeps of the training rows, and who may read it."""

import io

from helpers import PAIRS, write_pairs

from jaxdiff.data import corpus, in_memory, locations, seen
from jaxdiff.data.examples import Reading, Row
from jaxdiff.settings import DataSettings


def test_a_tokenized_test_file_is_known_by_the_training_rows_that_it_repeats(tmp_path):
    passage = 'Ada [SEP] Ada (born 1815) didn\'t write "Notes", 1 23.'
    path = write_pairs(tmp_path / "a.jsonl", [(passage, "Who?"), *PAIRS])
    hashes = seen.training_hashes(DataSettings(train=path, eval=path))
    tokenized = "ada [SEP] ada -LRB- born 1815 -RRB- did n't write `` Notes '' , 1 23 ."
    sources = passage, tokenized, passage.replace("1 23", "12 3"), "pink"
    assert [seen.count([Row(text, ("who ?",))], hashes) for text in sources] == [1, 1, 0, 0]


def test_held_out_rows_were_not_trained_on(tmp_path):
    data = DataSettings(train=write_pairs(tmp_path / "a.jsonl"))
    hashes = seen.training_hashes(data)
    assert seen.count(corpus.held_out_rows(data), hashes) == 0
    assert seen.count([Row(source, ("",)) for source, _ in PAIRS], hashes) == len(PAIRS) - 2


def test_rows_and_tokens_in_the_cache_are_for_their_owner_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDIFF_CACHE", str(tmp_path))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a secret")))
    (tmp_path / "data").mkdir()
    (tmp_path / "data").chmod(0o755)  # as an earlier release left it
    rows = in_memory.kept_in_cache(PAIRS, Reading("source", "target"), "train")
    corpus.held_out_rows(DataSettings(train=rows))
    locations.settled("-", "train")
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["data", "pipes", "rows"], 0o700)
