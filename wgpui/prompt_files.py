"""Reads a file of prompts: one a line, a table, or JSON. A row may bring settings of its own."""

import csv
import io
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wgpui.media.lyrics import CONTROL
from wgpui.typed_fields import FIELD_KINDS, checked_fields
from wgpui_models.catalog import OPTIONS
from wgpui_models.errors import Refusal
from wgpui_models.request import PATH_FIELDS

TABLES, DOCUMENTS = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson")
SUFFIXES = (".txt", *TABLES, *DOCUMENTS)
MAX_BYTES, MAX_ROWS, MAX_NESTING, MAX_COLUMNS = 20_000_000, 10_000, 10, 200
HEADER_WITHIN = 20  # lines; a spreadsheet may have a title above its table
DELIMITERS, NO_DELIMITER = ",;\t|", "\x1f"
SPELLINGS = {
    "prompts": "prompt",
    "positive_prompt": "prompt",
    "negative": "negative_prompt",
    "cfg": "guidance",
    "guidance_scale": "guidance",
    "num_frames": "frames",
    "num_inference_steps": "steps",
    "start_image": "image",
}

Entries = Iterator[tuple[str, dict[str, Any]]]  # where each one stands in the file, and its values by heading


@dataclass(frozen=True)
class Row:
    where: str  # such as "prompts.csv, line 3"
    values: dict[str, Any]  # fields of a Request
    notes: tuple[str, ...] = ()


def read(path: Path, images: bool = False) -> list[Row]:
    """With `images`, a row may name input files, relative to this one. An uploaded file has none beside it."""
    text, suffix = _text(path), path.suffix.lower()
    entries = (_table if suffix in TABLES else _document if suffix in DOCUMENTS else _lines)(text, path.name)
    rows = [_row(*entry, path.parent if images else None) for entry in itertools.islice(entries, MAX_ROWS + 1)]
    if len(rows) > MAX_ROWS:
        raise Refusal(f"{path.name} has more than {MAX_ROWS:,} prompts, which is the limit. Split it.")
    if not rows:
        raise Refusal(f"{path.name} has no prompts in it.")
    return rows


def _text(path: Path) -> str:
    if not path.is_file():
        raise Refusal(f"The prompt file {path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(f"{path.name} is larger than the limit of {MAX_BYTES // 10**6} MB for a prompt file.")
    content = path.read_bytes()
    not_text = f"{path.name} is not plain Unicode text. Save it as text or CSV with the encoding UTF-8."
    try:
        text = content.decode(json.detect_encoding(content)).rstrip("\x1a\0")
    except UnicodeDecodeError as error:
        raise Refusal(not_text) from error
    if CONTROL.search(text) or text.startswith(("{\\rtf", "%PDF")):
        raise Refusal(not_text)
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return re.sub(r"(?m)^```\w*$", "", text)  # the fence around a list that was copied from a chat


def _lines(text: str, name: str) -> Entries:
    if re.match(r'\s*(\[\s*(\{\s*)?"|\{\s*"[^"\n]*"\s*:)', text):
        return _document(text, name)
    if any(mark in text[:10_000] and len(_header(text, mark) or ()) > 1 for mark in DELIMITERS):
        return _table(text, name)  # a spreadsheet's "Unicode text" is a table named .txt
    numbered = enumerate(io.StringIO(text), start=1)
    return ((f"{name}, line {number}", {"prompt": line}) for number, line in numbered if line.strip())


def _header(text: str, delimiter: str) -> list[str] | None:
    with suppress(csv.Error):
        for cells in itertools.islice(csv.reader(io.StringIO(text), delimiter=delimiter), HEADER_WITHIN):
            if "prompt" in map(_field, cells):
                return cells
    return None


def _table(text: str, name: str) -> Entries:
    headers = {delimiter: _header(text, delimiter) or [] for delimiter in (NO_DELIMITER, *DELIMITERS)}
    # With one column nothing is split, since a spreadsheet that separates by semicolons leaves commas unquoted.
    delimiter = max(headers, key=lambda mark: len(headers[mark]))
    if not (header := headers[delimiter]):
        yield from _one_column(text, name)
        return
    named = [field for field in map(_field, header) if field in FIELD_KINDS]
    if twice := next((field for field in set(named) if named.count(field) > 1), None):
        raise Refusal(f"{name} has two columns for {twice}. Remove one.")
    records = itertools.dropwhile(
        lambda record: "prompt" not in map(_field, record[1]), _records(text, delimiter, name)
    )
    _, header = next(records)
    last = max(at for at, heading in enumerate(header) if heading.strip())
    for where, cells in records:
        if any(cell.strip() for cell in cells[last + 1 :]):
            raise Refusal(
                f'{where} has more cells than there are headings. Put "quotes" around text with {delimiter!r}.'
            )
        if cells != header:
            yield where, {heading: _unguarded(cell) for heading, cell in zip(header, cells, strict=False)}


def _one_column(text: str, name: str) -> Entries:
    for at, (where, cells) in enumerate(_records(text, NO_DELIMITER, name)):
        pieces = re.split(f"[{DELIMITERS}]", line := cells[0].rstrip(DELIMITERS + " "))
        heading = at == 0 and len(pieces) > 1 and any(_field(piece) in FIELD_KINDS for piece in pieces)
        if heading or "\t" in line or (len(pieces) > 1 and any(piece.strip().isdigit() for piece in pieces)):
            raise Refusal(f'{where} seems to have several columns. Add a first row that names them, one as "prompt".')
        if line:
            yield where, {"prompt": _unguarded(line)}


def _records(text: str, delimiter: str, name: str) -> Iterator[tuple[str, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield f"{name}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Refusal(
            f'{name}, line {line} cannot be read as CSV: {error}. Check its quotes, and that a heading is "prompt".'
        ) from error


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from taking text for a formula."""
    return re.sub(r"^'(?=[=+@-])", "", cell)


def _document(text: str, name: str) -> Entries:
    entries = list(itertools.islice(_json_values(text, name), MAX_ROWS + 1))
    if len(entries) == 1 and isinstance(whole := entries[0], dict):
        lists = [key for key, value in whole.items() if _field(key) == "prompt" and isinstance(value, list)]
        shared = {key: value for key, value in whole.items() if key not in lists} if lists else {}
        entries = whole[lists[0]] if lists else entries
    else:
        shared, entries = {}, entries[0] if len(entries) == 1 and isinstance(entries[0], list) else entries
    for number, entry in enumerate(entries, start=1):
        where = f"{name}, entry {number}"
        if not isinstance(entry, str | dict):
            raise Refusal(f'{where} must be a prompt in quotes, or an object with a "prompt".')
        if isinstance(entry, dict) or entry.strip():
            yield where, shared | (entry if isinstance(entry, dict) else {"prompt": entry})


def _json_values(text: str, name: str) -> Iterator[Any]:
    """One, or one a line."""
    too_deep = Refusal(f"{name} is nested more than {MAX_NESTING} levels deep, which is the limit.")
    decoder, start, at = json.JSONDecoder(), re.compile(r"\S"), 0
    while found := start.search(text, at):
        try:
            value, at = decoder.raw_decode(text, found.start())
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            raise Refusal(f"{name} is not valid JSON: {error}.") from error
        level = [value]
        for _ in range(MAX_NESTING):
            inside = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
            level = [one for one in itertools.chain.from_iterable(inside) if isinstance(one, dict | list)]
        if level:
            raise too_deep
        yield value


def _field(heading: str) -> str:
    name = "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading[:100]).lower()))
    return SPELLINGS.get(name, name)


def _row(where: str, cells: dict[str, Any], folder: Path | None) -> Row:
    if len(cells) > MAX_COLUMNS:
        raise Refusal(f"{where} has more than {MAX_COLUMNS} values, which is the limit.")
    values: dict[str, Any] = {"prompt": ""}
    options, notes = {}, []
    for heading, cell in cells.items():
        name, value = _field(heading), cell.strip() if isinstance(cell, str) else cell
        if value in ("", None):
            continue
        if name in OPTIONS:
            options[name] = str(value)
        elif name not in FIELD_KINDS:
            notes.append(f"The prompt file's {heading.strip()[:50]!r} is not a setting, and is not used.")
        elif name in PATH_FIELDS and folder is None:
            raise Refusal(f"{where} names a file as its {name}. Only `generate --prompts` can read those.")
        elif name in PATH_FIELDS and folder and isinstance(value, str):
            values[name] = str(folder / os.path.expanduser(value))  # noqa: PTH111 (Path's raises on ~photo.jpg)
        else:
            is_number = FIELD_KINDS[name] in (int, float) and isinstance(value, str)
            values[name] = _number(value, FIELD_KINDS[name] is int, f"{where}: {name}") if is_number else value
    values = checked_fields(values, where)
    return Row(where, values | ({"options": values.get("options", {}) | options} if options else {}), tuple(notes))


def _number(typed: str, whole: bool, label: str) -> int | float:
    text = unicodedata.normalize("NFKC", typed).lstrip("'+").replace("−", "-")
    if whole and re.fullmatch(r"[1-9]\d{0,2}([,.'’\s]\d{3}){1,6}", text) and not re.fullmatch(r"\d+[.,]000", text):
        return int(re.sub(r"\D", "", text))
    if whole and (found := re.fullmatch(r"(-?\d{1,30})([.,]0{1,2})?", text)):
        return int(found[1])
    if not whole and re.fullmatch(r"-?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?", text):
        return float(text.replace(",", "."))
    rounded = " A spreadsheet has rounded it: format that column as text." if re.search(r"\dE\+\d", text) else ""
    raise Refusal(f"{label} must be a {'whole ' if whole else ''}number in plain digits, not {typed[:50]!r}.{rounded}")
