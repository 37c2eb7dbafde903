"""The one HTML table that notebooks are shown. Everything that goes into it is escaped here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_LEFT = 'style="text-align:left"'


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]], text: str = "") -> str:
    """It sets no colours, so that it suits any theme. `text` follows in a fixed-width font."""
    from html import escape  # Its table of entities would add to each worker's start.

    def row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag} {_LEFT}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row("td", cells) for cells in rows)
    return (
        f"<div><strong>{escape(title)}</strong><table><thead>{row('th', columns)}</thead><tbody>{body}</tbody></table>"
        f"{f'<pre>{escape(text)}</pre>' if text else ''}</div>"
    )
