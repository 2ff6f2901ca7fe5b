"""Decides whether an episode id that stands in two files names one episode, where no column can show it.

Files that each number their episodes afresh look much like an episode that is split over files. So the ids are trusted
only if they show one log that was cut into pieces:

- the only ids that files share are at their seams, in the last row of one file and the first row of the next;
- and one of those began in the middle of a file, so it is not the number at which every file starts.
"""

from collections.abc import Callable, Sequence

import numpy as np


class SharedIds:
    """Notes the ids of a log that is read with its files kept apart."""

    def __init__(self) -> None:
        self.cut_episodes = 0  # the times that an id came again in a later file, and its episode had not ended
        self._last_files: dict[str, int] = {}  # by id
        self._opening_ids: set[str] = set()  # those in a file's first row, unless they go on from the file before
        self._file = -1
        self._last_id: str | None = None
        self._shares_only_seams = True
        self._has_seam_from_mid_file = False

    @property
    def show_one_log(self) -> bool:
        return self._shares_only_seams and self._has_seam_from_mid_file

    def see(self, file: int, ids: Sequence[str], id_of_row: np.ndarray, has_ended: Callable[[int, str], bool]) -> None:
        """Takes a batch's distinct ids. `has_ended` says whether an id's last row in a file is marked as an end."""
        seam_id = None
        if file != self._file:
            first_id = ids[id_of_row[0]]
            if first_id == self._last_id:
                seam_id = first_id
                self._has_seam_from_mid_file |= first_id not in self._opening_ids
            else:
                self._opening_ids.add(first_id)
        for episode_id in ids:
            last_file = self._last_files.get(episode_id, file)
            if last_file != file:
                self._shares_only_seams &= episode_id == seam_id
                self.cut_episodes += not has_ended(last_file, episode_id)
            self._last_files[episode_id] = file
        self._file = file
        self._last_id = ids[id_of_row[-1]]
