"""Reads logged data of every supported format as episodes, for offline runs and for demonstrations.

`dataset.py` is the way in. A source holds either whole episodes (`recordings.py`) or one step in each row of a table
(`logs.py`). pyarrow is imported only for tables.
"""

from headrace.data.dataset import Dataset, open_dataset
from headrace.data.spaces import Spaces
from headrace.data.summary import Summary, summary_facts

__all__ = ["Dataset", "Spaces", "Summary", "open_dataset", "summary_facts"]
