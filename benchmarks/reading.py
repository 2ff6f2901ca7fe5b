"""Measures the time and the memory that it takes to load a log into a replay table, for each number of rows.

Each load runs in a new process. Its memory is the peak of the resident set, less that before the first row is read.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from headrace.buffer.layout import Layout
from headrace.buffer.table import Table
from headrace.configs.schema.data import InputSettings
from headrace.data import open_dataset

OBS = [f"sensor_{index}" for index in range(11)]  # Hopper's sizes
ACTION = [f"motor_{index}" for index in range(3)]
EPISODE_ROWS = 1000
GROUP_ROWS = 1_000_000  # about the size of pyarrow's own row groups


def write_log(path: Path, rows: int, is_interleaved: bool) -> None:
    """Writes random steps. In an interleaved log, all episodes take turns from the first row to the last."""
    rng = np.random.default_rng(0)
    writer = None
    for first in range(0, rows, GROUP_ROWS):
        numbers = np.arange(first, min(first + GROUP_ROWS, rows))
        columns = {name: rng.standard_normal(len(numbers), np.float32) for name in (*OBS, *ACTION, "reward")}
        episodes = numbers % (rows // EPISODE_ROWS) if is_interleaved else numbers // EPISODE_ROWS
        table = pa.table({**columns, "episode": episodes})
        writer = writer or (pyarrow.csv.CSVWriter if path.suffix == ".csv" else pq.ParquetWriter)(path, table.schema)
        writer.write_table(table)
    writer.close()


def load(path: Path) -> Table:
    dataset = open_dataset([str(path)], InputSettings(columns={"obs": OBS, "action": ACTION}))
    table = Table(Layout(dataset.specs, capacity=dataset.rows), streams=1)
    for piece in dataset.pieces():
        table.add_episodes(piece)
    return table


def status_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(path: Path, small_path: Path) -> tuple[float, int, int]:
    """Returns the CPU seconds, the table's bytes and the peak bytes of one load. A small load warms it up."""
    load(small_path)
    before = status_bytes("VmRSS")
    began = time.process_time()
    table = load(path)
    return time.process_time() - began, table.nbytes, status_bytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--format", choices=["parquet", "csv"], default="parquet")
    parser.add_argument("--interleaved", action="store_true", help="keep every episode open until the last rows")
    options = parser.parse_args()
    print("| Rows | CPU seconds | Table, MB | Peak, MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path, small_path = (Path(folder, f"{name}.{options.format}") for name in ("log", "small"))
        write_log(small_path, EPISODE_ROWS, is_interleaved=False)
        for rows in options.rows:
            write_log(path, rows, options.interleaved)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, table_bytes, peak_bytes = process.submit(measure, path, small_path).result()
            print(f"| {rows:,} | {seconds:.1f} | {table_bytes / 1e6:,.0f} | {peak_bytes / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
