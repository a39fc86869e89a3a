"""From examples to batches."""

import datetime
import itertools
import mmap
from collections import Counter

import numpy as np
import pytest
from helpers import PAIRS, rows_of, tiny_settings, write_pairs

from jaxdiff import UserError
from jaxdiff.data import corpus
from jaxdiff.data.batches import Batcher, rows_for_step
from jaxdiff.data.examples import read_examples
from jaxdiff.data.star_graphs import LEVELS
from jaxdiff.data.synthetic import date_in_words
from jaxdiff.data.templates import Template, Window
from jaxdiff.data.tokenizer import Tokenizer, learn_backend, read_backend
from jaxdiff.distributed import sharding
from jaxdiff.storage import hub
from jaxdiff.training import initialization
from jaxdiff.types import Framing

SPECIAL = "a <pad> <s> </s> <mask> <ctc_blank> [SEP] [MASK] <|endoftext|> {x} <b>"


def build(path, **changes):
    config = tiny_settings("arm", str(path), **changes)
    tokenizer = initialization.new_tokenizer(config)
    return corpus.training_corpus(config.data, tokenizer, Framing()), tokenizer, config


def texts_of(column, tokenizer):
    return [tokenizer.decode(column[row].tolist()) for row in range(len(column))]


@pytest.mark.parametrize(
    "name",
    [
        "bpe",
        "words",
        "facebook/bart-base",
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
    ],
)
def test_text_that_spells_a_special_token_stays_text(name, tmp_path):
    backend = (
        read_backend(hub.fetch(name, ["tokenizer.json"]))
        if "/" in name
        else learn_backend(name, [SPECIAL], 400)
    )
    first = Tokenizer(backend, ["mask", "blank"])
    (tmp_path / "tokenizer.json").write_text(first.to_json())
    for tokenizer in (first, Tokenizer(read_backend(tmp_path), ["mask", "blank"])):
        [ids], vocabulary = tokenizer.encode([SPECIAL]), tokenizer.vocabulary
        assert vocabulary == first.vocabulary
        assert len(set(vocabulary.control)) == 5
        assert vocabulary.blank == vocabulary.size - 1
        assert not set(ids) & set(vocabulary.control)
        assert "".join(tokenizer.decode(ids).lower().split()) == "".join(SPECIAL.lower().split())


def test_what_is_cut_or_skipped_is_counted(tmp_path):
    write_pairs(
        tmp_path / "a.jsonl",
        [("a b c d", "x"), ("a", "  "), ("a", "x y z"), ("", "  y" + " " * 999)],
    )
    data, tokenizer, _ = build(tmp_path / "a.jsonl", data__max_source_len=5, data__max_target_len=4)
    assert texts_of(data.source, tokenizer) == ["<s> a b c</s>", "<s> a</s>", "<s></s>"]
    assert texts_of(data.target, tokenizer) == ["x", "x y", "y"]
    counted = {name: count for name, count in data.counts.items() if count}
    assert counted == {"truncated_sources": 1, "truncated_targets": 1, "empty_targets": 1}


def test_a_corpus_is_split_tokenized_once_and_renewed_when_it_changes(tmp_path, monkeypatch):
    path = tmp_path / "a.txt"
    path.write_text("a b c d e\nb a\n")
    data, tokenizer, config = build(path, data__max_target_len=4)
    assert texts_of(data.target, tokenizer) == ["a b", "c d", "e", "b a"]
    assert isinstance(data.target[0].base.base.obj, mmap.mmap)
    with monkeypatch.context() as patch:
        patch.delattr(Tokenizer, "encode")
        patch.delattr(corpus, "learn_backend")
        assert (
            corpus.training_corpus(
                config.data, initialization.new_tokenizer(config), Framing()
            ).digest
            == data.digest
        )
    path.write_text("e e\n")
    assert texts_of(
        corpus.training_corpus(config.data, tokenizer, Framing()).target, tokenizer
    ) == ["e e"]


def test_held_out_sources_are_not_trained_on(tmp_path):
    write_pairs(tmp_path / "a.jsonl", PAIRS + [(source, "other") for source, _ in PAIRS])
    data, tokenizer, config = build(tmp_path / "a.jsonl", data__eval="")
    held_out = {f"<s> {row.source}</s>" for row in corpus.held_out_rows(config.data)}
    assert (len(held_out), len(data)) == (2, 76)
    trained = set(texts_of(data.source, tokenizer))
    assert trained == {f"<s> {source}</s>" for source, _ in PAIRS} - held_out


def test_nothing_to_train_on_is_an_error(tmp_path):
    with pytest.raises(UserError, match="no row with a target"):
        build(write_pairs(tmp_path / "a.jsonl", [("a", "")]))


def test_each_epoch_holds_every_row_once_in_a_new_order():
    epochs = np.concatenate([rows_for_step(3, step, 4, 10) for step in range(5)]).reshape(2, 10)
    assert np.sort(epochs).tolist() == [list(range(10))] * 2
    assert epochs[0].tolist() != epochs[1].tolist()
    assert (
        rows_for_step(4, 0, 20, 10).tolist()
        != rows_for_step(3, 0, 20, 10).tolist()
        == epochs.ravel().tolist()
    )


def test_a_host_reads_the_rows_of_its_devices_and_no_others(tmp_path, monkeypatch):
    data, _, _ = build(write_pairs(tmp_path / "a.jsonl", [("a " * n, "x") for n in range(30)]))
    batcher, rows = (
        Batcher(data, sharding.make_mesh(), 0, 8, (32, 6), pad=0),
        rows_for_step(0, 5, 8, 30),
    )
    expected, read, lookup = (
        [tuple(data.source[row]) for row in rows],
        set(),
        corpus.Column.__getitem__,
    )
    assert rows_of(batcher(5).source) == expected
    monkeypatch.setattr(
        corpus.Column, "__getitem__", lambda column, row: read.add(row) or lookup(column, row)
    )
    monkeypatch.setattr(
        "jax.make_array_from_callback", lambda shape, layout, share: share((slice(4, 8),))
    )
    assert rows_of(batcher(5).source) == expected[4:]
    assert read == set(rows[4:])


def test_long_documents_are_encoded_a_few_at_a_time_into_the_same_corpus(tmp_path, monkeypatch):
    whole = build(write_pairs(tmp_path / "a.jsonl", [*PAIRS, ("a", "")] * 20))[0]
    monkeypatch.setattr(corpus, "_CHARACTERS_AT_A_TIME", 1)
    assert (
        build(write_pairs(tmp_path / "b.jsonl", [*PAIRS, ("a", "")] * 20))[0].digest == whole.digest
    )


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        ("cat", "c d cat, e f"),
        ("a", "a concat c d cat,"),
        ("g h", "d cat, e f g h"),
        ("ONCA", "a concat c d cat,"),
    ],
)
def test_the_window_keeps_the_answer(answer, kept):
    window = Window(Template("{answer} [SEP] {context}"), "context", "answer", words=4)
    assert window.cut(f"{answer} [SEP] a concat c\nd cat, e f g h") == f"{answer} [SEP] {kept}"
    assert window.cut("dog [SEP] a cat") is window.cut("no separator") is None


@pytest.mark.parametrize(
    ("date", "words"),
    [
        ("1905-03-22", "the twenty second of March nineteen oh five"),
        ("2000-01-30", "the thirtieth of January two thousand"),
        ("1800-12-12", "the twelfth of December eighteen hundred"),
        ("2026-05-04", "the fourth of May twenty twenty six"),
    ],
)
def test_dates_in_words(date, words):
    assert date_in_words(datetime.date.fromisoformat(date)) == words


def edges_of(text):
    nodes = list(map(int, text.split()))
    return list(zip(nodes[::2], nodes[1::2], strict=True))


@pytest.mark.parametrize("name", LEVELS)
def test_star_graphs_are_stars_and_the_test_graphs_are_new(name):
    train, test = (
        list(read_examples(f"task:{name}:{split}", "source", "target"))
        for split in ("train", "test")
    )
    graphs = [{frozenset(edges_of(row.source)[:-1]) for row in rows} for rows in (train, test)]
    assert (len(graphs[0]), len(graphs[1]), len(graphs[0] & graphs[1])) == (50_000, 5_000, 0)
    level, lengths = LEVELS[name], set()
    for source, target in test[:500]:
        (*edges, (start, goal)), path = edges_of(source), edges_of(target)
        nodes = [path[0][0], *(end for _, end in path)]
        assert set(path) <= set(edges)
        assert (nodes[0], nodes[-1], list(itertools.pairwise(nodes))) == (start, goal, path)
        (centre, most), (_, second) = Counter(begin for begin, _ in edges).most_common(2)
        assert (most, second) == (level.chains, 1)
        assert len(nodes) - 1 - nodes.index(centre) >= level.after_centre
        assert (
            len({node for edge in edges for node in edge} & set(range(level.labels)))
            == len(edges) + 1
        )
        lengths.add(len(nodes))
    assert lengths == set(range(level.fewest_nodes, level.most_nodes + 1))
