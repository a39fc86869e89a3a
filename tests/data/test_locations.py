"""Data as it is published and saved: other shapes of JSON, spreadsheets, archives, shards and
pipes.
"""

import contextlib
import datetime
import io
import json
import os
import threading
import zipfile
from pathlib import Path

import datasets
import fsspec
import openpyxl
import pandas
import pytest
from helpers import tiny_settings

from jaxdiff import UserError
from jaxdiff.data.examples import Reading, read_examples, read_rows

CASES = Path(__file__).parents[1] / "cases"
PAIRS = [("a", "b é"), ("  c", "d")]
FRAME = pandas.DataFrame(PAIRS, columns=["source", "target"])
CSV = FRAME.to_csv(index=False)


def read(path, source="{source}", target="{target}", *others):
    return list(read_examples(str(path), source, target, *others))


@pytest.fixture(autouse=True)
def in_a_folder_named_like_a_pattern(tmp_path, monkeypatch):
    (tmp_path / "Project [old]").mkdir()
    monkeypatch.chdir(tmp_path / "Project [old]")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("indent.jsonl", [("body", "    y = x\n    return y")]),
        ("cr.src", [("one\rstill one", "ONE"), ("two", "TWO"), ("three", "THREE\rSTILL THREE")]),
        ("pandas_code.tsv", [("q1", "def f():\n\treturn 1"), ("q2", 'say "hi"')]),
        ("nan.jsonl", [("a", "b"), ("c", "")]),
        ("cat.csv", [("a", "b"), ("c", "d")] * 2),
        ("pd.json", [("a", "b"), ("c", "")]),
        ("chat.jsonl", [("hi", "yo")]),
        ("title.csv", [("a", "b")]),
        ("multi.jsonl", [("a", "x y"), ("a", "x z")]),
    ],
)
def test_the_cases(name, expected):
    assert read(CASES / name) == expected


def test_a_template_joins_and_indexes_lists_and_reaches_a_chats_messages():
    source = "The pump failed. Crews closed the road."
    assert read(CASES / "lists.jsonl", "{source}", "{target.0}") == [
        (source, "Pump fault shuts road")
    ]
    assert read(CASES / "lists.jsonl", "{source.-1}{source.7}", "{target.*}") == [
        ("Crews closed the road.", "Pump fault shuts road Road shut")
    ]
    assert read(CASES / "chat.jsonl", "{messages.0.content}", "{messages.assistant}") == [
        ("hi", "yo")
    ]
    turns = [("system", "Be brief."), ("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d")]
    Path("a.jsonl").write_text(
        json.dumps({"conversations": [{"from": x, "value": y} for x, y in turns]})
    )
    assert read("a.jsonl") == [("system: Be brief.\nuser: a\nassistant: b\nuser: c", "d")]
    with pytest.raises(UserError, match=r"line 1: .* Reach into it, as in \{messages.role\}"):
        Path("b.jsonl").write_text('{"messages": [{"role": 1}], "target": "a"}')
        read("b.jsonl", "{messages}")


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_every_json_that_pandas_writes(orient):
    FRAME.to_json("a.json", orient=orient)
    assert read("a.json") == PAIRS


def test_json_keyed_by_id_by_column_or_under_a_name():
    records = FRAME.to_dict("records")
    for document in (
        dict(zip("xy", records, strict=True)),
        FRAME.to_dict("list"),
        {"n": 2, "rows": records},
    ):
        Path("a.json").write_text(json.dumps(document))
        assert read("a.json") == PAIRS
    Path("a.json").write_text(json.dumps({"x": records[0]}))
    assert read("a.json", "{id}") == [("x", "b é")]
    Path("a.json").write_text(json.dumps({"train": records, "test": records}))
    with pytest.raises(UserError, match="several tables: train, test"):
        read("a.json")


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx", "a.parquet", "a.jsonl"])
def test_cells_that_pandas_wrote_come_back_as_they_were(name):
    texts = [
        "  indented",
        "tab\there",
        'if x:\n\treturn "y"',
        "a,b;c|d",
        '"quoted"',
        "cr\rhere",
        "007",
        "end ",
    ]
    frame = pandas.DataFrame({"source": texts, "target": texts[::-1]})
    {
        "a.csv": lambda: frame.to_csv(name, lineterminator="\r\n"),
        "a.tsv": lambda: frame.to_csv(name, sep="\t", lineterminator="\r\n"),
        "a.xlsx": lambda: frame.replace("\r", "_x000D_", regex=True).to_excel(name),
        "a.parquet": lambda: frame.to_parquet(name),
        "a.jsonl": lambda: frame.to_json(name, orient="records", lines=True),
    }[name]()
    assert read(name) == list(zip(texts, texts[::-1], strict=True))


def test_the_header_is_the_first_row_with_the_columns():
    Path("a.csv").write_text("sep=;\nSource: the archive\n\n" + CSV.replace(",", ";"))
    assert [row[:3] for row in read_rows("a.csv", Reading("source", "target"))] == [
        ("a", ("b é",), 5),
        ("  c", ("d",), 6),
    ]
    Path("b.csv").write_text(CSV + "\ufefftarget,source\nf,e\n")
    assert read("b.csv") == [*PAIRS, ("e", "f")]


def test_a_spreadsheets_numbers_and_dates_are_read_as_typed():
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (
        ["A title"],
        [],
        ["Source", "Target"],
        [7.0, datetime.date(1969, 7, 20)],
        [],
        [0.1 + 0.2],
    ):
        sheet.append(row)
    book.save("a.xlsx")
    assert read("a.xlsx") == [("7", "1969-07-20"), ("0.3", "")]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "zip"])
def test_compressed_files_open_and_cut_ones_are_refused(suffix):
    path = Path(f"a.csv.{suffix}")
    with (
        path.open("wb") as file,
        fsspec.compression.compr[fsspec.utils.infer_compression(path.name)](
            file, mode="wb"
        ) as packed,
    ):
        packed.write(CSV.encode())
    assert read(path) == PAIRS
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"a.csv.{suffix} cannot be read"):
        read(path)


def test_shards_in_a_folder_a_pattern_or_an_archive():
    Path("shards").mkdir()
    with zipfile.ZipFile("shards.zip", "w") as archive:
        for name, text in {
            "part-10.csv": "source,target\ne,f",
            "part-2.csv": CSV,
            "._part-2.csv": "\0",
            "README.txt": "?",
        }.items():
            Path("shards", name).write_text(text)
            archive.writestr(name, text)
    for location in ("shards", "shards/part-*.csv", Path("shards/part-*").absolute(), "shards.zip"):
        assert read(location) == [*PAIRS, ("e", "f")]
    for name in ("train.csv", "test.csv"):
        Path("shards", name).write_text(CSV)
    with pytest.raises(UserError, match="mixes train and test files"):
        read("shards")


def test_a_saved_data_set_and_its_splits(tmp_path):
    splits = {"train": FRAME, "validation": FRAME[:1]}
    datasets.DatasetDict(
        {k: datasets.Dataset.from_pandas(v) for k, v in splits.items()}
    ).save_to_disk(tmp_path / "d")
    data = tiny_settings("arm", str(tmp_path / "d")).data
    assert (read(data.train), read(data.eval)) == (PAIRS, PAIRS[:1])
    with pytest.raises(UserError, match="holds the splits train, validation"):
        read(tmp_path / "d")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_an_encoding_is_a_setting_that_the_refusal_names(encoding):
    Path("a.csv").write_text(CSV, encoding)
    with pytest.raises(UserError, match=r"data\.encoding"):
        read("a.csv")
    assert read("a.csv", "source", "target", encoding) == PAIRS


def test_lines_that_end_in_cr_alone():
    Path("a.txt").write_bytes(b"a\rb\r")
    Path("a.csv").write_bytes(CSV.replace("\n", "\r").encode())
    assert (read("a.txt", target=""), read("a.csv")) == ([("a", ""), ("b", "")], PAIRS)


@contextlib.contextmanager
def pipe(name, text):
    os.mkfifo(name)
    writer = threading.Thread(target=Path(name).write_text, args=[text], daemon=True)
    writer.start()
    yield name
    writer.join()


@pytest.mark.parametrize(
    "text", [CSV, FRAME.to_json(orient="records", lines=True), FRAME.to_json(indent=1)]
)
def test_pipes_and_standard_input(text, monkeypatch):
    with pipe("rows", text) as name:
        assert read(name) == PAIRS
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    data = tiny_settings("arm", "-", data__eval="").data
    assert read(data.train) == read(data.train) == PAIRS  # Training reads its rows several times.


def test_plain_text_through_a_pipe_and_a_format_by_setting():
    with pipe("rows", "one, two\nthree\n") as name:
        assert read(name, target="") == [("one, two", ""), ("three", "")]
    Path("a.dat").write_text(CSV)
    assert read("a.dat", "source", "target", "utf-8", "csv") == PAIRS


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_nesting_has_a_limit(name):
    def write(depth):
        Path(name).write_text(
            '{"source": "a", "target": "b", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
        )

    write(200)
    assert read(name) == [("a", "b")]
    for depth in (201, 1200, 100_000):
        write(depth)
        with pytest.raises(UserError, match="nested at most 200 deep"):
            read(name)


def test_a_workbook_with_rows_on_several_sheets_is_refused_by_their_names():
    book = openpyxl.Workbook()
    for title, rows in (("Blank form", []), ("May", [["a", "b"]]), ("June", [["c", "d"]])):
        sheet = book.create_sheet(title)
        for row in (["source", "target"], *rows):
            sheet.append(row)
    book.save("a.xlsx")
    with pytest.raises(UserError, match=r"several sheets: 'May', 'June'\."):
        read("a.xlsx")
    del book["May"]
    book.save("a.xlsx")
    assert read("a.xlsx") == [("c", "d")]
