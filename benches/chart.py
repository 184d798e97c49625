#!/usr/bin/env python3
"""Summarises the last run of `cargo bench --bench queries`. Needs matplotlib.

    benches/chart.py target/criterion docs/speedup.svg

Prints a Markdown table, and draws each query's ratio to stock DataFusion.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

results, chart = map(Path, sys.argv[1:])
groups = defaultdict(dict)
for ours in results.glob("*/skewjoin/new"):
    group, query = json.loads((ours / "benchmark.json").read_text())["group_id"].split("/", 1)
    groups[group][query] = [
        json.loads((folder / "estimates.json").read_text())["median"]["point_estimate"] / 1e6
        for folder in (ours.parent.parent / "stock/new", ours)
    ]
ratios = {group: {query: stock / ours for query, (stock, ours) in times.items()} for group, times in groups.items()}
means = dict(sorted(((group, geometric_mean(ratios[group].values())) for group in groups), key=lambda g: -g[1]))

print("| group | queries | geometric mean | best | worst | its ms: stock, ours |\n|---|---|---|---|---|---|")
for group, mean in means.items():
    worst, *_, best = sorted(ratios[group], key=ratios[group].get)
    cells = [f"{ratios[group][query]:.2f} `{query}`" for query in (best, worst)]
    times = ", ".join(f"{ms:.2f}" if ms < 10 else f"{ms:.0f}" for ms in groups[group][worst])
    print(f"| `{group}` | {len(ratios[group])} | {mean:.2f} | {cells[0]} | {cells[1]} | {times} |")

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
figure, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
dots = [(ratio, row) for row, group in enumerate(means) for ratio in ratios[group].values()]
axes.scatter(*zip(*dots), alpha=0.6, label="one query")
axes.scatter(means.values(), range(len(means)), marker="|", s=260, color="black", label="geometric mean")
axes.axvline(1, color="grey", linewidth=1)
axes.set_xscale("log", base=2)
axes.xaxis.set_major_formatter("{x:g}×")
axes.set_yticks(range(len(means)), means)
axes.invert_yaxis()
axes.set_xlabel("times faster than stock DataFusion")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(loc="lower right", frameon=False)
figure.savefig(chart, metadata={"Date": None, "Creator": None})
