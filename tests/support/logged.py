"""Makes logs whose transitions are known, and lists the transitions of a dataset."""

import csv
import random
from itertools import pairwise

import numpy as np

from headrace.configs.schema.data import InputSettings
from headrace.core.specs import StepType
from headrace.data import Spaces, open_dataset

COLUMNS = {"obs": ["temperature", "flow"], "action": ["valve"], "reward": "profit", "episode": "batch"}
WITH_NEXT = COLUMNS | {"next_obs": ["next temperature", "next flow"]}


def opened(*sources, spaces=None, **keys):
    return open_dataset([str(source) for source in sources], InputSettings(**keys), spaces or Spaces())


def plant(lengths=(3, 1, 6, 4, 2)):
    """Returns a list of rows for each episode. In turn, the episodes are terminated, truncated and left unfinished."""
    return [
        [
            {
                "batch": f"b{episode}",
                "temperature": episode + 0.5,
                "flow": step * 1.25,
                "next temperature": episode + 0.5,
                "next flow": (step + 1) * 1.25,
                "valve": (episode + step) % 4 / 4 - 0.25,
                "profit": episode * 1000 + step + 0.5,
                "terminated": step == length - 1 and episode % 3 == 0,
                "truncated": step == length - 1 and episode % 3 == 1,
            }
            for step in range(length)
        ]
        for episode, length in enumerate(lengths)
    ]


def in_order(episodes):
    return [row for episode in episodes for row in episode]


def interleaved(episodes, seed=0):
    turns = [index for index, episode in enumerate(episodes) for _ in episode]
    random.Random(seed).shuffle(turns)
    remaining = [iter(episode) for episode in episodes]
    return [next(remaining[turn]) for turn in turns]


def expected(episodes, with_next=False):
    """Returns the episodes' transitions as `transitions` does, by the manual's rules."""
    found = []
    for row in in_order(episodes):
        obs = [row["temperature"], row["flow"]]
        next_obs = [row["next temperature"], row["next flow"]]
        is_last = any(row is episode[-1] for episode in episodes)
        if with_next or not is_last:
            found.append((obs, [row["valve"]], row["profit"], next_obs, row["terminated"]))
        elif row["terminated"]:
            found.append((obs, [row["valve"]], row["profit"], obs, True))
    return sorted(found)


def transitions(dataset):
    """Returns each transition's observation, action, reward, next observation and termination, sorted."""
    found = []
    for piece in dataset.pieces():
        assert piece.records["kind"][0] == StepType.START
        assert piece.records["kind"][-1] > StepType.STEP
        for before, after in pairwise(piece.records):
            assert (after["kind"] == StepType.START) == (before["kind"] > StepType.STEP)
            if after["kind"] != StepType.START:
                values = (before["obs0"], after["action"], after["reward"], after["obs0"])
                found.append((*(np.asarray(value).tolist() for value in values), after["kind"] == StepType.TERMINATED))
    return sorted(found)


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_parquet(path, rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)
    return path
