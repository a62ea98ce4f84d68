"""Writes text so that a spreadsheet leaves it alone, and reads it back exactly.

An apostrophe goes before what would become a formula, number or date. Text that editors trim or
cannot hold follows its apostrophe as a JSON string.
"""

import json
import re
from contextlib import suppress

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_CONVERTED = re.compile(
    rf"[=+\-@#].*|true|false|{_MONTH}[\W\d]+|[^\w/]*\d(?:[\W\d]|[eT]|[ap]m|{_MONTH})*+",
    re.IGNORECASE,
)


def protect(text: str) -> str:
    """The cell that holds `text`."""
    if not text.isprintable() or text != text.strip() or text.startswith("'"):
        escaped = (c if c.isprintable() and c not in '"\\' else json.dumps(c)[1:-1] for c in text)
        return f'\'"{"".join(escaped)}"'
    return f"'{text}" if _CONVERTED.fullmatch(text) else text


def reveal(cell: str) -> str:
    """The text in a cell. An apostrophe that `protect` would not have added is part of it."""
    cell = cell.strip()
    if cell.startswith("'\""):
        with suppress(ValueError):
            return str(json.loads(cell[1:]))
    return cell[1:] if cell.startswith("'") and _CONVERTED.fullmatch(cell[1:]) else cell
