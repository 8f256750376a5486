"""Tables for notebooks. Every cell is escaped, since names come from users."""

from collections.abc import Sequence
from html import escape


def facts_table(facts: dict[str, str]) -> str:
    """Return a table with one row for each fact: its name, and its text."""
    rows = [_row([_cell("th", name, align="left"), _cell("td", text, align="left")]) for name, text in facts.items()]
    return f"<table>{''.join(rows)}</table>"


def numbers_table(caption: str, rows: Sequence[Sequence[str]]) -> str:
    """Return a table whose cells are aligned on the right. The first row is the header."""
    parts = [_cell("caption", caption, align="left")]
    for index, texts in enumerate(rows):
        tag = "th" if index == 0 else "td"
        parts.append(_row([_cell(tag, text, align="right") for text in texts]))
    return f"<table>{''.join(parts)}</table>"


def _row(cells: Sequence[str]) -> str:
    return f"<tr>{''.join(cells)}</tr>"


def _cell(tag: str, text: str, align: str) -> str:
    # Notebooks would also set text between two dollar signs as mathematics.
    safe = escape(text).replace("$", "<span>$</span>")
    return f'<{tag} style="text-align:{align};padding:0.2em 0.7em">{safe}</{tag}>'
