"""Draw a benchmark's saved results as bars: python chart.py RESULTS.json CHART.svg"""

import json
import sys
from html import escape
from pathlib import Path

from report import Results, count, median

# Title, row, key, and the contenders that are left to the tables.
PANELS = [
    ("Pictures from S3, per second of the client's CPU", "pictures-s3", "cpu_rate", ()),
    ("Pictures a second from disk", "pictures-disk", "rate", ()),
    ("Tokens a second", "tokens", "rate", ()),
    ("Records a second", "records", "rate", ("mlindex-dicts", "mlindex-sampler")),
]
WIDTH, LABELS, BARS, LINE = 760, 210, 480, 22
OURS, THEIRS = "#0b62d6", "#9aa4af"


def svg(results: Results) -> str:
    """Each panel has its own linear scale. The white background makes it suit any theme."""
    if not any(row in results["rows"] for _, row, *_ in PANELS):
        sys.exit(f"The results hold none of the rows {', '.join(row for _, row, *_ in PANELS)}.")
    heading, y = "What a training loop gets, shuffled", 28
    parts = [f'<text x="16" y="{y}" font-size="16" font-weight="bold">{heading}</text>']
    for title, row, key, left_out in PANELS:
        entries = results["rows"].get(row, {})
        rates = {name: median(entries[name], key) or 0 for name in entries if name not in left_out}
        if rates:
            y += LINE + 10
            parts.append(f'<text x="16" y="{y}" font-weight="bold">{escape(title)}</text>')
        for name, rate in sorted(rates.items(), key=lambda item: -item[1]):
            y += LINE
            label = escape(entries[name]["label"].replace("`", ""))
            length = BARS * rate / (max(rates.values()) or 1)
            missing = "failed" if entries[name]["error"] else "not measured"
            parts += [
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{label}</text>',
                f'<rect x="{LABELS}" y="{y - 13}" width="{length:.1f}" height="16" '
                f'fill="{OURS if name.startswith("mlindex") else THEIRS}"/>',
                f'<text x="{LABELS + length + 6:.1f}" y="{y}">'
                f"{count(rate) if rate else missing}</text>",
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
