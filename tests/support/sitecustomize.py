"""Python imports this in every process that a test starts, since the suite puts this folder on PYTHONPATH."""

import os
import sys

from fewer_collections import collect_garbage_rarely

collect_garbage_rarely()
if "FORK_SERVER_SOCKET" in os.environ and any(each.endswith("default_worker.py") for each in sys.orig_argv[1:3]):
    from fork_server import hand_over

    hand_over(os.environ["FORK_SERVER_SOCKET"])
