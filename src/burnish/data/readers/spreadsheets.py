"""Reads CSV, TSV and Excel files as rows of text cells, skipping any titles above the header."""

import csv
import datetime
import logging
import re
import warnings
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, islice
from typing import IO, Any

from burnish.data.readers import limits
from burnish.data.readers.rows import ReaderOptions, Rows
from burnish.errors import UserError, did_you_mean

log = logging.getLogger(__name__)

_HEAD_LINES = 60  # The number of lines at a file's start that are searched for the header.
_LONGEST_HEADER = 2**16
_DECIMAL_COMMA = re.compile(r"-?[\d. ]*\d,\d+")
_NUMBER_FORMAT = re.compile(r"(#,##)?(?P<digits>0+(\.(?P<decimals>0+))?(?P<percent>%?))")
_QUOTING = 'Put a cell in quotes if it holds {!r}, a quote or a line break, and write " as "".'

_Records = Iterator[tuple[int, list[str]]]
"""An iterator of (line or row number, cells), with one item for each row of a table."""


def read_csv(
    lines: Iterator[str], name: str, options: ReaderOptions, likely_delimiter: str
) -> Rows:
    """Read the rows of a CSV or TSV file, finding its delimiter and its header."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_SIZE))
    head = [next(lines, "")]
    while len(head) < _HEAD_LINES and len(head[-1]) <= _LONGEST_HEADER:
        head.append(next(lines, ""))
    delimiters = likely_delimiter + ",;\t|"
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE):
        delimiters, head[0] = declared[1], "\n"
    sample = [line[:_LONGEST_HEADER] for line in head]
    if found := (options.find_header or _find_csv_header)(sample, delimiters, options):
        start, delimiter = found
        if len(head[start].rstrip(" \n,;\t|")) > _LONGEST_HEADER:
            raise UserError(f"{name}: {limits.TOO_WIDE}")
        header = next(csv.reader(sample[start:], delimiter=delimiter))
        skip_spaces = _has_leading_spaces(header)
        records = _parse(chain(head[start:], lines), name, start + 1, delimiter, skip_spaces)
        if skip_spaces and any(cell[-1:] == " " for cell in header):
            records = ((number, [cell.rstrip() for cell in cells]) for number, cells in records)
        yield from _read_table(head[:start], records, f"{name}, line", options, delimiter)


def read_xlsx(
    file: IO[bytes], name: str, options: ReaderOptions, budget: limits.SizeBudget
) -> Rows:
    """Read the sheet that `options` names, or else the only visible one that holds tasks."""
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles and extensions.
        values = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        formulas = openpyxl.load_workbook(file, read_only=True, keep_links=False)
    if (sheet := options.sheet) and sheet not in values:
        raise UserError(f"{name} has no sheet `{sheet}`. {did_you_mean(sheet, values.sheetnames)}")
    for worksheet in (*values, *formulas):
        worksheet.reset_dimensions()  # Some programs record too small a size, which loses rows.
    headers = {}
    for title in [sheet] if sheet else [x.title for x in values if x.sheet_state == "visible"]:
        head = [list(map(_shown_text, row)) for row in islice(values[title].rows, _HEAD_LINES)]
        if (start := _find_header(head, options)) is not None:
            headers[title] = start, any(map(options.is_prompt, head[start]))
    chosen = [title for title, (_, has_prompt) in headers.items() if has_prompt] or list(headers)
    if len(chosen) > 1:
        example = f"'{name}?sheet={chosen[0]}'"
        raise UserError(f"{name} has the sheets {', '.join(chosen)}. Name one, as in {example}.")
    for title in chosen:
        log.info("%s: reading the sheet `%s`.", name, title)
        records = _sheet_records(values[title], formulas[title], name, budget)
        titles = ["".join(cells) for _, cells in islice(records, headers[title][0])]
        yield from _read_table(titles, records, f"{name}, row", options, None)


def _find_csv_header(
    head: list[str], delimiters: str, options: ReaderOptions
) -> tuple[int, str] | None:
    """Return the header's index among a file's first lines, and the delimiter that fits best.

    A header is found for each delimiter. The best one is chosen by these criteria, in order: it
    names a prompt column, it has several cells, it comes earlier, and it has more cells.
    """
    ranks = {}
    for delimiter in delimiters:
        reader = csv.reader(head, delimiter=delimiter)
        rows, ends = zip(*((cells, reader.line_num) for cells in reader), strict=True)
        if (index := _find_header(list(rows), options)) is not None:
            start, width = ends[index - 1] if index else 0, _width(rows[index])
            has_prompt = any(map(options.is_prompt, rows[index]))
            ranks[start, delimiter] = has_prompt, width > 1, -start, width
    return max(ranks, key=ranks.__getitem__, default=None)


def _find_header(rows: list[list[str]], options: ReaderOptions) -> int | None:
    """Return the index of the header among a table's first rows, or None if they are all empty.

    Only comments and titles may be above the header. A title has fewer cells than the header, or is
    a sentence that was split at its commas. So a data row is never taken for the header, even if it
    holds column names.
    """

    def is_comment(row: list[str]) -> bool:  # `#id,question` and `# question,answer` are headers.
        has_names = any(options.is_prompt(cell) or options.is_answer(cell) for cell in row[1:])
        return bool(re.match("#.", row[0])) and not has_names

    def is_title(row: list[str], header: list[str]) -> bool:  # A sentence may hold a comma.
        is_sentence = _has_leading_spaces(row[: _width(row)]) and not _has_leading_spaces(header)
        return is_sentence or _width(row) < _width(header)

    filled = [n for n, row in enumerate(rows) if _width(row) and not is_comment(row)]
    possible = [n for n in filled if all(is_title(rows[m], rows[n]) for m in filled if m < n)]
    named = [n for n in possible if any(map(options.is_prompt, rows[n]))]
    if not (candidates := named or possible):
        return None
    # The first candidate is only a title, even if it is a column name such as "Problem", when a
    # wider candidate follows and most of the rows below that one are wider too.
    width = _width(rows[named[0]]) if named else 1
    wider = next((n for n in candidates if _width(rows[n]) > width), candidates[0])
    below = [len(rows[n]) > width for n in filled if n > wider]
    return wider if 2 * sum(below) > len(below) else candidates[0]


def _width(cells: list[str]) -> int:
    """Return the number of cells, without the empty ones at the end."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def _has_leading_spaces(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell[:1] == " " for cell in cells[1:])


def _read_table(
    titles: list[str], records: _Records, label: str, options: ReaderOptions, delimiter: str | None
) -> Rows:
    """Turn a header and the records after it into rows. `delimiter` is None for an Excel sheet."""
    number, header = next(records)
    if "".join(titles).strip(' \n",;\t|'):
        log.warning("%s %d is the header. What is above it is taken for a title.", label, number)
    header = [cell.strip().strip('"').strip() for cell in header]
    names = [cell or f"column_{n}" for n, cell in enumerate(header[: _width(header)], start=1)]
    spelling = {name.lower(): name for name in names}
    limits.check_columns([spelling[name.lower()] for name in names], f"{label} {number}")
    used = [
        n for n, name in enumerate(names, 1) if options.is_prompt(name) or options.is_answer(name)
    ]
    min_cells = max(used, default=0) if delimiter else 0
    advice = _QUOTING.format(delimiter) if delimiter else "Give every column a name."
    lower_header, last_number, last_start = [cell.lower() for cell in header], 0, ""
    # Where cells end in semicolons, a comma in an answer is usually a decimal point.
    comma_columns = [n for n, x in enumerate(names) if options.is_answer(x) and delimiter == ";"]
    for number, cells in records:
        if not (whole := "".join(cells)).strip():
            continue
        starts_alike = cells[0].strip().lower() == lower_header[0]
        if starts_alike and [cell.strip().lower() for cell in cells] == lower_header:
            log.warning("%s %d repeats the header, so it is skipped.", label, number)
            continue
        if len(cells) < min_cells or "".join(cells[len(names) :]).strip():
            counts = f"{len(cells)} cells, and the header has {len(names)}"
            raise UserError(f"{label} {number} has {counts}. {advice}")
        is_early = number < _HEAD_LINES
        if is_early and any(map(options.is_prompt, cells)) and any(map(options.is_answer, cells)):
            remedy = "If it is the header, start each title line with `#`."
            log.warning("%s %d is read as a task. %s", label, number, remedy)
        if comma_columns and _DECIMAL_COMMA.fullmatch(answer := cells[comma_columns[0]]):
            remedy = "If its comma is a decimal point, write a point."
            log.warning("%s %d: the answer %s stays as typed. %s", label, number, answer, remedy)
            comma_columns.clear()
        last_number, last_start = number, cells[0]
        row = {name: cell or None for name, cell in zip(names, cells, strict=False)}
        yield label, number, row, len(whole)
    if last_start.strip(" :").lower() in ("total", "totals", "grand total"):
        log.warning("%s %d is a row of totals, and it is read as a task.", label, last_number)


def _parse(
    lines: Iterator[str], name: str, number: int, delimiter: str, skip_spaces: bool
) -> _Records:
    """Parse lines, of which the first has the line number `number`, with CSV's quoting.

    Many TSV writers never quote, so a TSV line that breaks the quoting rules is read as it stands.
    """
    record: list[str] = []
    unread: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        while line := unread.pop() if unread else next(lines, ""):
            if (size := len(line) + (size if record else 0)) > limits.MAX_ROW_SIZE:
                raise UserError(f"{name}, line {number}: {limits.TOO_LARGE}")
            if "\0" in line:
                raise UserError(f"{name}, line {number} is not text. Save the file as UTF-8 CSV.")
            record.append(line)
            yield line

    while True:
        reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)
        try:
            for cells in reader:
                if len(record) > 1 and all(x.count("\t") == len(cells) - 1 > 0 for x in record):
                    log.warning("%s, line %d: a quote joins several lines into one.", name, number)
                yield number, cells
                number += len(record)
                record.clear()
            return
        except csv.Error as error:
            cause = "does not close" if "end of data" in str(error) else "is followed by more text"
            if delimiter != "\t":
                advice = _QUOTING.format(delimiter)
                raise UserError(f"{name}, line {number}: a quoted cell {cause}. {advice}") from None
        yield number, record[0].rstrip("\n").split("\t")
        number += 1
        unread += reversed(record[1:])
        record.clear()


def _sheet_records(values: Any, formulas: Any, name: str, budget: limits.SizeBudget) -> _Records:
    """Yield the number and the cells' text of each row of an Excel sheet.

    `values` is the sheet loaded with its formulas' saved results, and `formulas` is the same sheet
    loaded with the formulas. Raises `UserError` for an error cell or a formula with no saved
    result.
    """
    for number, (row, sources) in enumerate(zip(values.rows, formulas.rows, strict=True), start=1):
        for cell, source in zip(row, sources, strict=True):
            unsaved = source.data_type == "f" and cell.value is None and cell.data_type != "str"
            if unsaved or cell.data_type == "e":
                problem = "a formula with no saved result" if unsaved else f"the error {cell.value}"
                raise UserError(
                    f"{name}: the cell {values.title}!{cell.coordinate} holds {problem}. Fix it or "
                    "make it text, and save the file from a spreadsheet program."
                )
        texts = list(map(_shown_text, row))
        budget.charge(limits.ROW_BYTES + sum(limits.VALUE_BYTES + len(x) for x in texts), name)
        yield number, texts[: _width(texts)]


def _shown_text(cell: Any) -> str:
    """Return an Excel cell's value as text, with dates in ISO format.

    A number gets the decimals, leading zeros and percent sign of its format, but no thousands
    separators. Any other number format is ignored.
    """
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return "" if value is None else str(value).replace("_x000D_", "")  # An escaped CR.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel has 15 digits.
    if not (shown := _NUMBER_FORMAT.fullmatch(cell.number_format)):
        return f"{number:f}"
    with localcontext(rounding=ROUND_HALF_UP):
        text = f"{number:.{len(shown['decimals'] or '')}{shown['percent'] or 'f'}}"
    return text.zfill(len(shown["digits"]) + (number < 0))
