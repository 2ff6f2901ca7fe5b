"""A callback that adds the CPU seconds of the driver's process, since it started, to each result."""

import time
from typing import Any


class CpuClock:
    def on_train_result(self, result: dict[str, Any]) -> None:
        result["cpu_s"] = time.process_time()
