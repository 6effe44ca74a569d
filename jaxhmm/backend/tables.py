"""Tables as lines of text."""

from collections.abc import Sequence


def aligned(table: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """Lines with the first `left` columns to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    sides = [str.ljust] * left + [str.rjust] * len(widths)
    return [
        "  ".join(side(cell, n) for side, cell, n in zip(sides, row, widths, strict=False)).rstrip()
        for row in table
    ]
