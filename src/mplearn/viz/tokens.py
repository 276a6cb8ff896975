"""The strip of right and wrong tokens in a report, as HTML."""

from html import escape

from mplearn.checking.token_map import MIXED, RIGHT, WRONG, Stretch, TokenMap
from mplearn.viz.style import INK, rank_colour, tint

_SYMBOLS = {WRONG: "✗", RIGHT: "·", MIXED: "±"}
_FILLS = {WRONG: tint("#D55E00", 0.55), RIGHT: "#F2F2F2", MIXED: tint("#D55E00", 0.25)}


def tokens_html(tensor: str, tokens: TokenMap) -> str:
    legend = tokens.legend([_SYMBOLS[mark] for mark in (WRONG, RIGHT, MIXED)])
    caption = f"<code>{escape(tensor)}</code>: {escape(tokens.caption())}. ({escape(legend)})"
    strip = "".join(_stretch(stretch, tokens) for stretch in tokens.stretches())
    style = "display:flex;flex-wrap:wrap;gap:4px 8px;margin:2px 0 8px"
    return f'<div>{caption}</div><div style="{style}">{strip}</div>'


def _stretch(stretch: Stretch, tokens: TokenMap) -> str:
    cells = "".join(
        f'<span title="{tokens.noun} {stretch.start + place * tokens.cell}" style="width:1.3em;'
        f'text-align:center;color:{INK};background:{_FILLS[mark]}">{_SYMBOLS[mark]}</span>'
        for place, mark in enumerate(stretch.marks)
    )
    rule = f"border-bottom:3px solid {rank_colour(stretch.rank)}"
    return (
        f'<div><div style="font-size:85%;{rule}">rank {stretch.rank}</div>'
        f'<div style="display:flex;gap:1px">{cells}</div>'
        f'<div style="font-size:85%">{stretch.start}</div></div>'
    )
