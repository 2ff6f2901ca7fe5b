"""Draws the turns that `throughput.py --json` wrote. Needs the plot extra."""

import argparse
import json
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

SYSTEMS = ("Headrace", "SBX", "SB3", "RLlib")
TITLES = {"light": "light: DQN, CartPole", "heavy": "heavy: SAC, Pendulum", "pixels": "pixels: DQN, Pong"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("turns", type=Path)
    parser.add_argument("output", type=Path)
    given = parser.parse_args()
    turns, figure = json.loads(given.turns.read_text()), Figure(figsize=(10, 2.4), layout="constrained")
    for panel, (workload, title) in zip(figure.subplots(1, len(TITLES), sharey=True), TITLES.items(), strict=True):
        for place, system in enumerate(SYSTEMS):
            rates = turns[workload][system]
            middle, colour = median(rates), "C0" if system == "Headrace" else "0.7"
            panel.barh(-place, middle, xerr=[[middle - min(rates)], [max(rates) - middle]], color=colour)
            panel.annotate(f"{middle:,.0f}", (max(rates), -place), (4, 0), textcoords="offset points", va="center")
        panel.set_yticks([-place for place in range(len(SYSTEMS))], SYSTEMS)
        panel.set(title=title, xlabel="env steps/s")
        panel.margins(x=0.22)
        panel.locator_params(axis="x", nbins=4)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(given.output, dpi=110)


if __name__ == "__main__":
    main()
