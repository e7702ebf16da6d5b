"""One colour for each name, the same in every chart of a page."""

from collections.abc import Iterable

from layersim.report.html.markup import Markup, tag

COLOURS = 10
"""The style sheet has the colours `c0` to `c9`. More would be hard to tell apart, so further names are grey."""
REST = "rest"


class Palette:
    def __init__(self, names: Iterable[str]) -> None:
        """`names` must start with the most important, because only the first ones get colours."""
        self.names = list(dict.fromkeys(names))

    def style(self, name: str) -> str:
        return f"c{self.names.index(name)}" if name in self.names[:COLOURS] else REST

    def swatch(self, name: str) -> Markup:
        return tag("i", class_=f"swatch {self.style(name)}")

    def legend(self) -> Markup:
        items = [tag("li", self.swatch(name), name) for name in self.names[:COLOURS]]
        if others := self.names[COLOURS:]:
            label = others[0] if len(others) == 1 else f"{len(others)} others"
            items.append(tag("li", self.swatch(others[0]), label, title=", ".join(others)))
        return tag("ul", items, class_="legend")
