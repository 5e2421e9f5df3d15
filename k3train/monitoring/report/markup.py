"""HTML files that run no script and fetch nothing, and whose policy tells the browser so."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from k3train.monitoring.report.incidents import one_line

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { margin: 0; background: #f4f5f8; color: #1d2433; font: 14px/1.45 system-ui, sans-serif }
main { max-width: 1080px; margin: 0 auto; padding: 20px }
h1 { margin: 0; font-size: 24px; overflow-wrap: anywhere } h2 { margin: 0 0 8px; font-size: 15px }
p { margin: 2px 0 0; overflow-wrap: anywhere } p, th, .faint { color: #667085 }
section, .tiles div { background: white; border: 1px solid #e2e5ec; border-radius: 8px; padding: 12px 16px }
section { margin-top: 12px; overflow-x: auto } .list { max-height: 480px; overflow-y: auto }
.tiles { display: grid; grid-template-columns: repeat(auto-fit, minmax(110px, 1fr)); gap: 12px; margin-top: 14px }
.tiles div { display: grid; align-content: space-between } .tiles b { font-size: 22px }
.state { padding: 2px 10px; border-radius: 12px; color: white; background: #667085 }
.state { font-size: 13px; vertical-align: 4px }
.finished { background: #2f9e6e } .running { background: #2563c9 } .failed, .stalled { background: #d9453d }
img { display: block; width: 100% } .maps { display: flex; flex-wrap: wrap } .maps img { width: auto; max-width: 100% }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th { font-weight: 500; text-align: left } th, td { padding: 3px 16px 3px 0; vertical-align: top; white-space: nowrap }
tr + tr td { border-top: 1px solid #f0f2f5 } td:last-child { width: 100%; white-space: normal; overflow-wrap: anywhere }
.times td:nth-child(2), .times td:nth-child(3) { text-align: right }
.times td:nth-child(4) { min-width: min(260px, 18vw) }
i { display: inline-block; height: 10px; min-width: 2px; border-radius: 2px } .key { width: 10px; margin-right: 8px }
details { margin-top: 10px } summary { cursor: pointer; font-weight: 600; overflow-wrap: anywhere }
pre { margin: 0; padding: 2px 6px; min-height: 1.4em; font: 13px/1.4 ui-monospace, monospace; white-space: pre-wrap }
.trained { background: #e9f1fd; border-radius: 4px } .turns td:first-child { min-width: 110px }
"""


class Markup(str):
    """What k3train has written itself. All other text is escaped on its way in."""


def tag(name: str, *children: object, **attributes: str) -> Markup:
    named = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inside = "".join(c if isinstance(c, Markup) else escape(one_line(c, 1000)) for c in children if c is not None)
    return Markup(f"<{name}{named}>" + ("" if name == "img" else f"{inside}</{name}>"))


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], kind: str = "list") -> Markup:
    top = [tag("tr", *(tag("th", head) for head in heads))] if heads else []
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", *top, *body), class_=kind)


def verbatim(text: str) -> Markup:
    """For a ``pre``, with all its lines. A browser drops the first line break there."""
    return Markup("\n" + escape(text))


def document(title: str, *parts: Markup | None) -> str:
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">{tag("title", title)}'
        f"<style>{_STYLE}</style>"
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{tag("main", *parts)}</body></html>\n'
