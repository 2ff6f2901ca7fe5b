"""Encodes results as the bytes that are appended to result.json, progress.csv and the TensorBoard events file."""

import csv
import io
import json
import struct
import time
from collections.abc import Iterable

from headrace.configs import result_keys
from headrace.run.reporting.results import FlatResult, flat, nested

RESULTS = "result.json"
PROGRESS = "progress.csv"
EVENTS = "events.out.tfevents.0.headrace"
LOGS = (RESULTS, PROGRESS, EVENTS)

_REQUIRED_KEYS = {result_keys.ITERATION, result_keys.TIME, result_keys.CLOCK, result_keys.STEPS}


def headers(columns: list[str]) -> dict[str, bytes]:
    """Returns, by file name, the bytes with which each log starts."""
    return {RESULTS: b"", PROGRESS: _csv_line(columns), EVENTS: _event(time.time(), file_version="brain.Event:2")}


def lines(result: FlatResult, columns: list[str]) -> dict[str, bytes]:
    """Returns, by file name, the bytes that each log gets for one result. `columns` are those of the CSV."""
    scalars = [
        {"tag": key, "simple_value": value}
        for key, value in result.items()
        if value is not None and key != result_keys.CLOCK
    ]
    return {
        RESULTS: json.dumps(nested(result), allow_nan=False).encode() + b"\n",
        PROGRESS: _csv_line(result.get(column) for column in columns),
        EVENTS: _event(result[result_keys.CLOCK], step=result_keys.steps_of(result), summary={"value": scalars}),
    }


def parsed(line: bytes) -> FlatResult:
    """Returns the result on a line of result.json, or an empty dict if there is none, as when a crash cut it short."""
    try:
        value = json.loads(line)
    except ValueError:
        return {}
    result = flat(value) if isinstance(value, dict) else {}
    return result if result.keys() >= _REQUIRED_KEYS else {}


def _csv_line(cells: Iterable[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().encode()


def _event(wall_time: float, **fields: object) -> bytes:
    """Returns one TensorBoard event as a TFRecord: its length and then its data, each followed by a checksum.

    TensorBoard's own writers have a thread and a queue, whose contents a crash would lose.
    """
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    data = Event(wall_time=wall_time, **fields).SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, data))
