"""Plots KL against size and against decode speed, a row for each run that peers.py wrote with --json.

python benchmarks/plot.py docs/quality.svg "Default calibration" default.json "Same text" same.json
"""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot

FAMILIES = {
    "tvm": ("infopt, TVM", "#1f5fbf", "o", (6, 3, "left")),
    "ort": ("infopt, ONNX Runtime", "#6fb1e8", "D", (-6, 3, "right")),
    "llama.cpp": ("llama.cpp", "#d9730d", "s", (6, -10, "left")),
    "genai": ("ONNX Runtime GenAI", "#555555", "^", (6, 3, "left")),
}
"""Each family's name, colour and marker, and where its labels go so that they miss the others'."""


def plot_run(by_size: pyplot.Axes, by_speed: pyplot.Axes, title: str, rows: dict[str, dict]) -> None:
    for name, row in rows.items():
        family, _, variant = name.partition("/")
        if variant.endswith(":flash"):
            continue
        legend, colour, marker, (right, up, side) = FAMILIES[family]
        label = variant.removeprefix("quantize:bits=").replace(":method=", " ")
        # Both backends run the same weights.
        places = [(by_size, row["bytes"] / 2**20)] if family != "ort" else []
        for axes, x in (*places, (by_speed, statistics.median(row["decode"]))):
            axes.scatter(x, row["kl"], color=colour, marker=marker, label=legend)
            axes.annotate(label, (x, row["kl"]), (right, up), textcoords="offset points", color=colour, size=8, ha=side)
    for axes, quantity in ((by_size, "Weights, MiB"), (by_speed, "Decode, tokens per second")):
        axes.set(xlabel=quantity, ylabel="KL divergence, nats", yscale="log", title=title)
        axes.margins(0.16)
        axes.grid(alpha=0.25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("runs", nargs="+", metavar="TITLE FILE")
    arguments = parser.parse_args()
    runs = list(zip(arguments.runs[::2], arguments.runs[1::2], strict=True))
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, rows = pyplot.subplots(len(runs), 2, figsize=(10, 4 * len(runs)), squeeze=False, layout="constrained")
    for (title, file), row in zip(runs, rows, strict=True):
        plot_run(*row, title, json.loads(Path(file).read_text()))
    marks = {label: mark for mark, label in zip(*rows[0][1].get_legend_handles_labels(), strict=True)}
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=len(marks), frameon=False)
    figure.savefig(arguments.output)


if __name__ == "__main__":
    main()
