"""Renders docs/performance.svg from the ratios in docs/performance.md: `python -m benchmarks.plot`."""

from html import escape

from benchmarks.implementations import PROJECT_ROOT

HEADING = "## Comparison with the reference"
LABEL_WIDTH, UNIT_WIDTH, ROW_HEIGHT = 300, 120, 26


def parse_ratios(markdown):
    """Return (label, ratio), the first and last cell, for each row of the table under HEADING."""
    section = markdown.partition(HEADING)[2].partition("\n## ")[0]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    return [(row[0].strip(), float(row[-1])) for row in rows[2:]]


def render_svg(bars):
    width = LABEL_WIDTH + UNIT_WIDTH * max(ratio for _, ratio in bars) + 10
    height = ROW_HEIGHT * (len(bars) + 1) + 10
    reference_x = LABEL_WIDTH + UNIT_WIDTH
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}"'
    yield ' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    for row_number, (label, ratio) in enumerate(bars, start=1):
        y = ROW_HEIGHT * row_number
        yield f'<text x="{LABEL_WIDTH - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>'
        yield f'<rect x="{LABEL_WIDTH}" y="{y}" width="{UNIT_WIDTH * ratio:.0f}" height="19" fill="#1d5fcc"/>'
        yield f'<text x="{LABEL_WIDTH + 5}" y="{y + 14}" fill="white">{ratio:.2f}</text>'
    yield f'<path d="M{reference_x} {ROW_HEIGHT - 6}V{height - 6}" stroke="#888" stroke-dasharray="4"/>'
    yield f'<text x="{reference_x}" y="14" text-anchor="middle">the Go reference</text></svg>'


if __name__ == "__main__":
    bars = parse_ratios((PROJECT_ROOT / "docs/performance.md").read_text())
    (PROJECT_ROOT / "docs/performance.svg").write_text("\n".join(render_svg(bars)) + "\n")
