"""Plots the curves of each task of the learning suite, and rewrites the tables of scores in docs/evidence.md."""

import argparse
import re
from pathlib import Path
from statistics import fmean, median

import learning_efficiency
from learning_tasks import CURVES, HEADRACE, TASKS, Curve, Task, load_curves
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
TABLE = re.compile(r"(?<=<!-- scores -->\n).*(?=<!-- end of scores -->)", re.DOTALL)
EFFICIENCY_TABLE = re.compile(r"(?<=<!-- efficiency -->\n).*(?=<!-- end of efficiency -->)", re.DOTALL)
COLOURS = ("#1f6fb4", "#e07b1a")  # ours, and the peer's


def draw(task: Task, curves: dict[str, list[Curve]], path: Path) -> None:
    """Plots each seed's training returns as a line, and its greedy return as a dot at the line's end."""
    figure = Figure(figsize=(5, 3.2), dpi=90, layout="constrained")
    axes = figure.subplots()
    for (library, runs), colour in zip(curves.items(), COLOURS, strict=False):
        for index, curve in enumerate(runs):
            steps, _, returns = zip(*curve.points, strict=True)
            axes.plot(steps, returns, color=colour, linewidth=1.2, alpha=0.8, label=None if index else library)
            last_step = task.steps if task.target_return is None else steps[-1]
            axes.plot(last_step, curve.score, "o", color=colour, markersize=4)
    if task.published is not None:
        axes.plot(task.steps, task.published, "*", color="black", markersize=10, label="published")
    axes.set(title=task.config, xlabel="env steps", ylabel="return")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)


def scores(runs: list[Curve]) -> str:
    """Returns the median in bold, and then every seed's score."""
    every = ", ".join(f"{curve.score:.0f}" for curve in runs)
    return f"**{median(curve.score for curve in runs):.0f}** ({every})" if len(runs) > 1 else every


def table(measured: dict[Task, dict[str, list[Curve]]]) -> str:
    """Returns the Markdown table of every task's scores, beside the peer's and the published ones."""
    lines = ["| Config | Env steps | Headrace | Peer | Ours / peer's | Published |", "|---" * 6 + "|"]
    ratios = []
    for task, curves in measured.items():
        ours = curves[HEADRACE]
        theirs = curves.get(task.peer or "", [])
        peer = ""
        ratio = ""
        if theirs:
            ratios.append(median(curve.score for curve in ours) / median(curve.score for curve in theirs))
            peer = f"{task.peer}: {scores(theirs)}"
            ratio = f"{ratios[-1]:.2f}"
        steps = max(curve.points[-1][0] for curve in ours)
        published = "" if task.published is None else f"{task.published:.0f}"
        lines.append(f"| `{task.config}` | {steps:,} | {scores(ours)} | {peer} | {ratio} | {published} |")
    if ratios:
        lines += ["", f"The {len(ratios)} ratios average {fmean(ratios):.2f}, and the lowest is {min(ratios):.2f}."]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", type=Path, default=CURVES)
    parser.add_argument("--docs", type=Path, default=DOCS)
    arguments = parser.parse_args()
    measured = {}
    for task in TASKS.values():
        curves = {library: load_curves(arguments.curves, task, library) for library in task.libraries}
        if curves[HEADRACE] and not task.timed:
            measured[task] = curves
            draw(task, curves, arguments.docs / "evidence" / f"{task.config}.png")
    groups = learning_efficiency.groups(arguments.curves)
    for group in groups:
        if any(group.values()):
            learning_efficiency.draw(group, arguments.docs / "evidence" / learning_efficiency.plot_name(group))
    page = arguments.docs / "evidence.md"
    text = table(measured)
    efficiency = learning_efficiency.table(groups)
    page.write_text(EFFICIENCY_TABLE.sub(lambda _: efficiency, TABLE.sub(lambda _: text, page.read_text())))
    print(text, efficiency, sep="\n")


if __name__ == "__main__":
    main()
