"""Files as people save them, and the messages for those that cannot be read."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from jaxdiff import UserError
from jaxdiff.data.examples import read_examples
from jaxdiff.utils.limits import MAX_ROW_CHARACTERS

EXPECTED = [("007", "NA"), ('a, "b"; c', "café {x} <b>"), ("1.50", "")]
ROWS = [{"source": source, "target": target} for source, target in EXPECTED]
FORMS = {
    "a.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "typed.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS[:2])
    + '{"Source": 1.50, "target": null, "x": []}\n',
    "array.json": json.dumps(ROWS, indent=1, ensure_ascii=False) + "\n",
    "lines.json": "".join(json.dumps(row) + "\n" for row in ROWS),
    "a.csv": 'source,target\n007,NA\n"a, ""b""; c",café {x} <b>\n1.50,\n',
    "semicolons.csv": 'source;target\n007;NA\n"a, ""b""; c";café {x} <b>\n;\n1.50;\n',
    "tabs.csv": 'source\ttarget\n007\tNA\n"a, ""b""; c"\tcafé {x} <b>\n1.50\t\n',
    "headers.CSV": 'id, TARGET , Source,\n1,NA,007,\n2, café {x} <b>, "a, ""b""; c",\n3,,1.50,\n',
    "a.tsv": 'source\ttarget\n007\tNA\na, "b"; c\tcafé {x} <b>\n1.50\t\n',
}
SAVINGS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no final newline": lambda text: text.removesuffix("\n"),
}


def read(path, content, source="{source}", target="{target}"):
    data = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return list(read_examples(str(path), source, target))


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("saving", SAVINGS)
def test_every_form_gives_the_same_examples(tmp_path, saving, suffix):
    save = SAVINGS[saving]
    for name, text in FORMS.items():
        assert read(tmp_path / (name + suffix), save(text)) == EXPECTED, name
    sources, targets = (save("\n".join(side) + "\n") for side in zip(*EXPECTED[:2], strict=True))
    assert read(tmp_path / f"a.txt{suffix}", sources, source="") == [
        ("", source) for source, _ in EXPECTED[:2]
    ]
    (tmp_path / f"a.tgt{suffix}").write_bytes(
        gzip.compress(targets.encode()) if suffix else targets.encode()
    )
    assert read(tmp_path / f"a.src{suffix}", sources + "\n\n") == EXPECTED[:2]


@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gz"])
def test_parquet(tmp_path, name):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "table")
    assert read(tmp_path / name, (tmp_path / "table").read_bytes()) == EXPECTED


def test_quotes_and_line_breaks(tmp_path):
    assert read(tmp_path / "a.csv", 'source,target\r\n"a\r\n\r\nb",c\r\n') == [("a\n\nb", "c")]
    assert read(tmp_path / "a.tsv", 'source\ttarget\n"Go," he said\t"x\n') == [
        ('"Go," he said', '"x')
    ]
    assert read(tmp_path / "b.tsv", 'source\ttarget\n"a\tb\nc"\td\n') == [('"a', "b"), ('c"', "d")]
    assert read(tmp_path / "c.tsv", 'source\ttarget\n"a\nb"\t"""c"""\n') == [("a\nb", '"c"')]
    assert read(tmp_path / "a.txt", "a\u2028b\x0cc\n", target="") == [("a\u2028b\x0cc", "")]


def test_a_row_with_an_empty_source_is_kept(tmp_path):
    assert read(tmp_path / "a.csv", 'source\na\n""\nb\n', target="") == [
        ("a", ""),
        ("", ""),
        ("b", ""),
    ]
    assert read(tmp_path / "b.csv", "id,source\n1,\n", target="") == [("", "")]
    (tmp_path / "a.tgt").write_text("x\ny\nz\n")
    assert read(tmp_path / "a.src", "a\n\nb\n", target="") == [("a", ""), ("", ""), ("b", "")]


@pytest.mark.parametrize(
    "extra", [{"data": []}, {"data": [{}, {}]}, {"paragraphs": [{}]}, {"answers": {"text": None}}]
)
def test_an_extra_column_is_never_in_the_way(tmp_path, extra):
    assert read(tmp_path / "a.json", json.dumps(ROWS[0] | extra)) == EXPECTED[:1]
    assert read(tmp_path / "a.csv", "source,target,note,Note\n007,NA,a,b") == EXPECTED[:1]


def test_squads_nested_form_and_dotted_columns(tmp_path):
    questions = [
        {"question": "Who?", "answers": [{"text": "Ann"}, {"text": "x"}]},
        {"question": "Why?", "answers": []},
    ]
    nested = {
        "version": 1,
        "data": [{"title": "T", "paragraphs": [{"context": "Ann ran.", "qas": questions}]}],
    }
    rows = read(tmp_path / "a.json", json.dumps(nested), "{answer} [SEP] {context}", "{question}")
    assert rows == [("Ann [SEP] Ann ran.", "Who?"), (" [SEP] Ann ran.", "Why?")]
    assert read(tmp_path / "a.jsonl", '{"t": {"en": "a", "de": "b"}}', "{{{t.en}}}", "t.de") == [
        ("{a}", "b")
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "text,summary\na,b\n",
            "a.csv, line 2: there is no column 'source'. The columns are: text, summary",
        ),
        ("a.csv", "source,target\na,b\nc,d,e\n", "line 3: 3 cells, but the header has 2"),
        ("a.csv", 'source,target\na,"b\nc,d\n', "line 2: .*unclosed quote"),
        ("a.csv", "source,Source,target\na,b,c\n", "names a column twice"),
        ("a.csv", "source,target\na,café\n".encode("latin-1"), "line 2: this is not UTF-8"),
        ("a.csv", "source,target\n".encode("utf-16"), "line 1: this is not UTF-8.*data.encoding"),
        ("a.jsonl", '{"source": "a", "target": "b"}\n{"source": \n', "line 2: not valid JSON"),
        (
            "a.jsonl",
            '{"source": [["a"]], "target": "b"}',
            "line 1: the column 'source' holds objects or lists",
        ),
        (
            "a.jsonl",
            '{"source": "\\ud800", "target": "b"}',
            "line 1: the column 'source' is not valid UTF-8",
        ),
        ("a.json", '["a"]', "row 1: a row must be an object"),
        ("a.json", '[\n{"source": 1,}]', "line 2: not valid JSON"),
        ("a.parquet", "text", "cannot be read as parquet"),
        ("a.xlsx", "text", "cannot be read as xlsx"),
        ("a.doc", "text", "the name must end in"),
        ("a.txt", "text", "plain text, but sources and targets"),
        ("a.src", "text", "needs its targets in .*a.tgt"),
    ],
)
def test_a_bad_file_names_the_place_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


def test_glge_files_of_different_lengths_are_refused(tmp_path):
    (tmp_path / "a.tgt").write_text("x\ny\n")
    with pytest.raises(UserError, match=r"a\.src has 3 lines but .*a\.tgt has 2"):
        read(tmp_path / "a.src", "a\nb\nc\n")


def test_a_cut_off_gzip_file_is_refused(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a line\n" * 100)[:-12])
    with pytest.raises(UserError, match=r"a\.txt\.gz cannot be read"):
        list(read_examples(str(tmp_path / "a.txt.gz"), "", "{text}"))


@pytest.mark.parametrize(("name", "place"), [("a.jsonl", "line 2"), ("a.json", "row 2")])
def test_a_row_past_the_limit_is_refused(tmp_path, name, place):
    rows = [
        {"source": "a" * size, "target": "b"}
        for size in (MAX_ROW_CHARACTERS - 99, MAX_ROW_CHARACTERS + 1)
    ]
    with pytest.raises(UserError, match=f"{place}: a row may have at most 2,000,000 characters"):
        read(tmp_path / name, "\n".join(map(json.dumps, rows)))
