"""Forks the workers of the suite's shared Ray from one process that has already imported Ray, Numba and Headrace.

Those imports take longer than most of the tests' runs. Each actor still has a new process, and imports JAX by itself,
since JAX reads its variables at import. A test that starts a Ray of its own gets Ray's ordinary workers.
"""

import os
import pickle
import select
import signal
import socket
import sys
from contextlib import contextmanager, suppress

STANDARD_STREAMS = [0, 1, 2]


@contextmanager
def forking_workers():
    """Yields the variables with which a raylet's workers hand over to the server; see `sitecustomize.py`."""
    import subprocess
    import tempfile

    import psutil

    if sys.platform != "linux":  # elsewhere, system libraries do not survive a fork
        yield {}
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
        path = os.path.join(folder, "socket")  # such a path may have about a hundred characters
        listener.bind(path)
        listener.listen()
        command = [sys.executable, __file__, str(listener.fileno())]
        with psutil.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], process_group=0) as server:
            listener.close()  # If the server fails, a worker is then refused, and starts in the ordinary way.
            try:
                yield {"FORK_SERVER_SOCKET": path}
            finally:
                for process in [*server.children(recursive=True), server]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def hand_over(path):
    """Has the server run the worker that this process was started as, and exits when that has ended."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        socket.send_fds(connection, [b"."], STANDARD_STREAMS)
        blocked_signals = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        connection.sendall(pickle.dumps((sys.argv, dict(os.environ), os.getcwd(), blocked_signals)))
        connection.recv(1)
    os._exit(0)


def _import_what_workers_need():
    import gc

    import numpy as np
    import ray._private.workers.default_worker  # noqa: F401

    import headrace.actors.runner
    import headrace.buffer.table
    import headrace.run.pipeline.ray.actors  # noqa: F401
    from headrace.buffer.sum_tree import SumTree

    SumTree(2).set(np.array([0]), np.array([1.0]))  # Numba imports most of itself at the first call of a kernel.
    assert "jax" not in sys.modules
    del sys.modules["ray._private.workers.default_worker"]
    gc.freeze()


def _serve(listener):
    """Forks for each request, until the suite ends. Only a child returns, with the arguments of its worker."""
    has_imported = False
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        _, streams, _, _ = socket.recv_fds(connection, 1, len(STANDARD_STREAMS))
        with connection.makefile("rb") as request:
            arguments, environment, directory, blocked_signals = pickle.load(request)
        os.environ.clear()
        os.environ.update(environment)
        if not has_imported:  # not sooner, since Ray reads the raylet's variables at import
            _import_what_workers_need()
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
            has_imported = True
        is_child = os.fork() == 0
        for stream, standard in zip(streams, STANDARD_STREAMS, strict=True):
            if is_child:
                os.dup2(stream, standard)
            os.close(stream)
        if is_child:
            listener.close()
            connection.detach()  # It stays open until the worker ends.
            os.setpgid(0, 0)  # Ray may kill a worker's whole group.
            os.chdir(directory)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked_signals)
            return arguments
        connection.close()
    sys.exit()


if __name__ == "__main__":
    import runpy

    sys.argv = _serve(socket.socket(fileno=int(sys.argv[1])))
    sys.modules["numpy"].random.seed()
    runpy.run_path(sys.argv[0], run_name="__main__")
