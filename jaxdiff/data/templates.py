"""Column templates, such as `{answer} [SEP] {context}`, and the word window that is cut by one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxdiff.data.columns import cell, column_key, joined
from jaxdiff.errors import require

_PIECE = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")


class Missing(str):
    """A source none of whose columns has a value. No text is generated for it."""


class Template:
    """Makes a text from a row's columns.

    `{name}` is a column, `{{` and `}}` are braces, and text without any brace is the name of one
    column.
    """

    def __init__(self, text: str) -> None:
        self._literals: list[str] = [""]
        self.columns: list[str] = []
        for piece in _PIECE.split(text if re.search("[{}]", text) else f"{{{text}}}"):
            if piece in ("{{", "}}"):
                self._literals[-1] += piece[0]
            elif _PIECE.fullmatch(piece):
                self.columns.append(column_key(piece[1:-1]))
                self._literals.append("")
            else:
                require(
                    not re.search("[{}]", piece), f"The template {text!r} has an unmatched brace."
                )
                self._literals[-1] += piece
        require(self.columns, f"The template {text!r} names no column.")
        self._is_one_column = self._literals == ["", ""]

    def text(self, row: Any) -> str:
        """A column that holds a list is joined with spaces."""
        if self._is_one_column:
            return joined(cell(row, self.columns[0]))
        return self.fill({column: joined(cell(row, column)) for column in self.columns})

    def source(self, row: Any) -> str:
        """Returns `text`, marked as `Missing` if it holds nothing but the template's own words."""
        text = self.text(row)
        return Missing(text) if text == "".join(self._literals) else text

    def alternatives(self, row: Any) -> tuple[str, ...]:
        """As `text`, but a list that is the whole template gives each of its texts."""
        value = cell(row, self.columns[0]) if self._is_one_column else self.text(row)
        if isinstance(value, str):
            return (value,)
        return tuple(text for text in value if text.strip()) or ("",)

    def fill(self, cells: Mapping[str, str]) -> str:
        """The template with each column's text in its place."""
        pairs = zip(self.columns, self._literals[1:], strict=True)
        return self._literals[0] + "".join(cells[column] + literal for column, literal in pairs)

    def parse(self, text: str) -> dict[str, str] | None:
        """The reverse of `fill`, or None if `text` does not follow the template."""
        match = re.fullmatch("(.*?)".join(map(re.escape, self._literals)), text, re.DOTALL)
        return dict(zip(self.columns, match.groups(), strict=True)) if match else None


@dataclass(frozen=True)
class Window:
    """Cuts one column to the words around another.

    It works on the filled template, so on plain strings too.
    """

    template: Template
    column: str
    around: str
    words: int

    def __post_init__(self) -> None:
        for key, name in (("column", self.column), ("around", self.around)):
            require(
                name in self.template.columns,
                f"data.window.{key} is {name!r}, which is no column of data.source.",
            )

    def cut(self, source: str) -> str | None:
        """None where the source does not follow the template or lacks the text to centre on."""
        cells = self.template.parse(source)
        if cells is None:
            return None
        text = " ".join(cells[self.column].split())
        anchor = re.escape(" ".join(cells[self.around].split()))
        found = re.search(rf"(?<!\w){anchor}(?!\w)", text) or re.search(anchor, text, re.IGNORECASE)
        if found is None:
            return None
        words = text.split(" ")
        first = text.count(" ", 0, found.start())
        last = text.count(" ", 0, found.end())
        size = self.words + last - first + 1
        start = max(0, min(first - self.words // 2, len(words) - size))
        return self.template.fill(cells | {self.column: " ".join(words[start : start + size])})
