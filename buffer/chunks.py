"""An append-only log of records, cut into chunks that never change once full."""

from collections.abc import Callable

import numpy as np

Seal = Callable[[np.ndarray], np.ndarray]


def seal_in_heap(chunk: np.ndarray) -> np.ndarray:
    chunk.flags.writeable = False
    return chunk


class ChunkLog:
    """Record number `slot` lies in chunk `slot // chunk_records`. Chunks are uint8 [records, bytes].

    `seal` takes a full chunk and returns the read-only array to keep in its place.
    """

    def __init__(self, chunk_records: int, record_bytes: int, seal: Seal = seal_in_heap) -> None:
        self.chunk_records = chunk_records
        self.record_bytes = record_bytes
        self.chunks: dict[int, np.ndarray] = {}  # by number, oldest first
        self.next_slot = 0
        # For compiled code: entry i of each is about chunk `first + i`.
        self.first = 0
        self.addresses = np.zeros(0, np.int64)
        self.last_reader = np.zeros(0, np.int64)  # the newest row that reads the chunk
        self._seal = seal

    @property
    def nbytes(self) -> int:
        return len(self.chunks) * self.chunk_records * self.record_bytes

    def append(self, records: np.ndarray) -> None:
        while len(records):
            number, offset = divmod(self.next_slot, self.chunk_records)
            if offset == 0:
                self._place(number, np.empty((self.chunk_records, self.record_bytes), np.uint8))
            fits = min(len(records), self.chunk_records - offset)
            self.chunks[number][offset : offset + fits] = records[:fits]
            self.next_slot += fits
            records = records[fits:]
            if offset + fits == self.chunk_records:
                self._place(number, self._seal(self.chunks[number]))

    def restore(self, number: int, chunk: np.ndarray) -> None:
        """Take back a saved chunk. They come in order, and only the last may be short."""
        if not self.chunks:
            self.first = number
        self.next_slot = number * self.chunk_records
        if len(chunk) < self.chunk_records:
            self.append(chunk)
        else:
            self._place(number, self._seal(chunk))
            self.next_slot += len(chunk)

    def _place(self, number: int, chunk: np.ndarray) -> None:
        missing = number + 1 - self.first - len(self.addresses)
        if missing > 0:
            self.addresses = np.append(self.addresses, np.zeros(missing, np.int64))
            self.last_reader = np.append(self.last_reader, np.full(missing, -1))
        self.chunks[number] = chunk
        self.addresses[number - self.first] = chunk.ctypes.data

    def release(self, oldest_row: int, slots_in_use: np.ndarray) -> None:
        """Free the full chunks that no row from `oldest_row` on reads and that hold none of these slots."""
        full = self.next_slot // self.chunk_records - self.first
        unread = (self.last_reader[:full] < oldest_row) & (self.addresses[:full] != 0)
        if not unread.any():
            return
        for number in np.setdiff1d(np.flatnonzero(unread) + self.first, slots_in_use // self.chunk_records):
            del self.chunks[number]
            self.addresses[number - self.first] = 0
        gone = next(iter(self.chunks), self.first + full) - self.first
        self.first += gone
        self.addresses, self.last_reader = self.addresses[gone:], self.last_reader[gone:]
