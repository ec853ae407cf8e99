"""Gathers a folder of results into one table of targets, and plots each benchmark's times."""

from __future__ import annotations

import argparse
import json
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.report import RESULTS, table

_COLOURS = {"ours": "#1f6fb2", "peer": "#d9822b", "reference": "#9a9a9a"}


def plot(results: dict[str, Any], path: Path) -> bool:
    """A panel for each timed case, with a bar to each median and whiskers at the quartiles. False if none is."""
    from matplotlib.figure import Figure

    cases = [(case, [row for row in case["rows"] if row.get("ms")]) for case in results["cases"]]
    cases = [(case, rows) for case, rows in cases if rows and "roles" in case]
    if not cases:
        return False
    heights = [0.9 + 0.26 * len(rows) for _, rows in cases]
    figure = Figure(figsize=(9, 0.4 + sum(heights)), layout="constrained")
    panels = figure.subplots(len(cases), squeeze=False, height_ratios=[len(rows) for _, rows in cases])[:, 0]
    for panel, (case, rows) in zip(panels, cases, strict=True):
        names, medians = [row["contender"] for row in rows], [row["ms"] for row in rows]
        spans = [row.get("ms, quartiles") or [row["ms"]] * 2 for row in rows]
        whiskers = [[abs(span[end] - ms) for span, ms in zip(spans, medians, strict=True)] for end in (0, 1)]
        bars = panel.barh(
            names, medians, xerr=whiskers, color=[_COLOURS[case["roles"][name]] for name in names]
        )
        ratios = [row.get("over fastest peer") for row in rows]
        panel.bar_label(bars, ["" if ratio is None else f"{ratio:.2f}×" for ratio in ratios], padding=4)
        panel.set_title(textwrap.fill(case["title"], 70), loc="left", fontsize=10)
        panel.set_xlabel("ms")
        panel.margins(x=0.1)
        panel.invert_yaxis()
    facts = results["environment"]
    hardware = facts["cpu"] if facts["device"] == "cpu" else facts["device"]
    figure.suptitle(f"{path.stem}: {hardware}, {facts['ranks']} ranks, torch {facts['torch']}")
    figure.savefig(path)
    return True


def summarize(folder: Path, *, quick: bool = False) -> str:
    """Write `summary.md` and a picture for each benchmark, and return the targets' table."""
    targets, links = [], []
    for path in sorted(path for path in folder.glob("*.json") if path.stem.endswith("-quick") == quick):
        results = json.loads(path.read_text(encoding="utf-8"))
        facts = {key: results["environment"][key] for key in ("device", "ranks", "date")}
        targets += [{"benchmark": path.stem, **row, **facts} for row in results["targets"]]
        picture = f"\n\n![Times]({path.stem}.png)" if plot(results, path.with_suffix(".png")) else ""
        links.append(f"## [{path.stem}]({path.stem}.md){picture}")
    if not links:
        raise SystemExit(f"{folder} has no results. Run make bench first.")
    verdicts = ", ".join(
        f"{n} {verdict}" for verdict, n in Counter(row["verdict"] for row in targets).items()
    )
    head = f"# Targets: {verdicts or 'none'}\n\n{table(targets)}"
    (folder / "summary.md").write_text("\n\n".join([head, *links]) + "\n", encoding="utf-8")
    return head


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--quick", action="store_true", help="read the results of --quick runs")
    args = parser.parse_known_args()[0]  # The other options are the benchmarks' own.
    print(f"{summarize(args.results, quick=args.quick)}\n\nThe plots are in {args.results / 'summary.md'}")
