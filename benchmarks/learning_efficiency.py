"""Compares the learning suite's sample-efficient methods with SAC, by env steps and by CPU time."""

from pathlib import Path
from statistics import median

from learning_tasks import HEADRACE, TASKS, Curve, Task, load_curves
from matplotlib.figure import Figure

NOT_MEASURED = "not measured"


def groups(folder: Path) -> list[dict[Task, list[Curve]]]:
    """Returns, for each baseline, its curves followed by those of the tasks that are compared with it."""
    result = []
    for name in dict.fromkeys(task.baseline for task in TASKS.values() if task.baseline):
        tasks = [TASKS[name], *(task for task in TASKS.values() if task.baseline == name)]
        result.append({task: load_curves(folder, task, HEADRACE) for task in tasks})
    return result


def plot_name(group: dict[Task, list[Curve]]) -> str:
    return f"{next(iter(group)).name}-compared.png"


def draw(group: dict[Task, list[Curve]], path: Path) -> None:
    """Plots each seed's training returns against its env steps, and against its minutes."""
    figure = Figure(figsize=(10, 3.4), dpi=90, layout="constrained")
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for number, (task, runs) in enumerate(group.items()):
        colour = f"C{number}"
        for index, curve in enumerate(runs):
            steps, seconds, returns = zip(*curve.points, strict=True)
            minutes = [each / 60 for each in seconds]
            for axes, positions in ((by_steps, steps), (by_time, minutes)):
                label = None if index else task.config
                axes.plot(positions, returns, color=colour, linewidth=1.2, alpha=0.8, label=label)
                axes.plot(positions[-1], curve.score, "o", color=colour, markersize=4)
        if task.published is not None:
            by_steps.plot(task.steps, task.published, "*", color=colour, markersize=11, markeredgecolor="black")
    by_steps.set(xlabel="env steps", ylabel="return")
    by_steps.xaxis.set_major_formatter("{x:,.0f}")
    by_steps.legend(frameon=False)
    by_time.set(xlabel="minutes of one core")
    for axes in (by_steps, by_time):
        axes.grid(alpha=0.3)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)


def table(measured: list[dict[Task, list[Curve]]]) -> str:
    """Returns the Markdown table of the scores and the times, followed by the plots that there are."""
    lines = ["| Config | Env steps | Score | Over SAC's | Core-minutes | Published |", "|---" * 6 + "|"]
    for group in measured:
        baseline = next(iter(group.values()))
        for task, runs in group.items():
            cells = [NOT_MEASURED, "", ""]
            if runs:
                score = median(curve.score for curve in runs)
                every = ", ".join(f"{curve.score:.0f}" for curve in runs)
                ratio = f"{score / median(curve.score for curve in baseline):.2f}" if task.baseline and baseline else ""
                minutes = median(curve.points[-1][1] for curve in runs) / 60
                cells = [f"**{score:.0f}** ({every})", ratio, f"{minutes:.1f}"]
            published = "" if task.published is None else f"{task.published:.0f}"
            lines.append(f"| `{task.config}` | {task.steps:,} | {' | '.join(cells)} | {published} |")
    for group in measured:
        if any(group.values()):
            lines += ["", f"![Return against env steps and against time](evidence/{plot_name(group)})"]
    return "\n".join(lines) + "\n"
