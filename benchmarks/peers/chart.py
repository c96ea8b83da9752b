"""Draw a benchmark's saved results as bars: python chart.py RESULTS.json CHART.svg"""

import json
import sys
from html import escape
from pathlib import Path

from report import RATE, Results, count

PANELS = {
    "disk": "From disk",
    "http": "Over HTTP with 30 ms of delay",
    "s3": "From S3 (MinIO) with 30 ms of delay",
}
WIDTH, LABELS, BARS, LINE = 760, 250, 440, 24
OURS, THEIRS = "#0b62d6", "#9aa4af"


def svg(results: Results) -> str:
    """All panels share one linear scale. The background is its own, so it suits any theme."""
    panels = {
        title: {name: each[RATE] for name, each in measured.items() if name != "python"}
        for row, title in PANELS.items()
        if (measured := results["rows"].get(row))
    }
    most = max((rate for rates in panels.values() for rate in rates.values()), default=None)
    if most is None:
        sys.exit(f"The results hold none of the rows {', '.join(PANELS)}.")
    heading = f"Shuffled records a second, in batches of 256 from {results['records']:,}"
    y = 28
    parts = [f'<text x="16" y="{y}" font-size="16" font-weight="bold">{heading}</text>']
    for title, rates in panels.items():
        y += LINE + 10
        parts.append(f'<text x="16" y="{y}" font-weight="bold">{title}</text>')
        for name, rate in sorted(rates.items(), key=lambda item: -item[1]):
            y += LINE
            label, length = escape(results["contenders"][name]["label"]), BARS * rate / most
            parts += [
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{label}</text>',
                f'<rect x="{LABELS}" y="{y - 13}" width="{length:.1f}" height="17" '
                f'fill="{OURS if name == "mlindex" else THEIRS}"/>',
                f'<text x="{LABELS + length + 6:.1f}" y="{y}">{count(rate)}</text>',
            ]
    y += LINE + 8
    parts.append(f'<text x="16" y="{y}" font-size="11">{escape(results["machine"])}</text>')
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 16}" '
            f'width="{WIDTH}" role="img" font-family="sans-serif" font-size="13" fill="#1f2328">',
            f"<title>{heading}</title>",
            '<rect width="100%" height="100%" rx="6" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    Path(sys.argv[2]).write_text(svg(json.loads(Path(sys.argv[1]).read_text())))
