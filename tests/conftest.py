import os
import sys
import tempfile
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path

import pytest
from fewer_collections import collect_garbage_rarely
from fork_server import forking_workers

with suppress(ModuleNotFoundError):  # `make gpu-check` runs tests where only pytest is installed
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")


def pytest_configure(config):
    # Ray asks the cloud metadata addresses where it is unless this file exists. Headrace's guard stops
    # that too, but a test of the guard must be harmless even when the guard is broken.
    home = tempfile.TemporaryDirectory(prefix="headrace-home-")
    config.add_cleanup(home.cleanup)
    (Path(home.name) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    support = str(Path(__file__).parent / "support")
    path = os.pathsep.join(filter(None, [support, os.environ.get("PYTHONPATH")]))
    os.environ.update(HOME=home.name, RAY_USAGE_STATS_ENABLED="0", PYTHONPATH=path)
    collect_garbage_rarely()
    # Ray's workers would run at nice 15, and get next to no time beside another test or any other busy process.
    os.environ.update(RAY_worker_niceness="0")
    # Tests spend their time compiling tiny networks, not running them.
    os.environ.update(JAX_DISABLE_MOST_OPTIMIZATIONS="1", JAX_NUM_CPU_DEVICES="2")
    # XLA's older code generator compiles in half the time. A release that has dropped this flag would abort on it.
    if metadata.version("jaxlib").startswith("0.10."):
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
    for name in ("RAY_ADDRESS", "XDG_CACHE_HOME"):
        os.environ.pop(name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs everything that starts Ray, so there is one shared instance and the other core is left free."""
    for item in items:
        by_parameter = hasattr(item, "callspec") and item.callspec.params.get("through_ray")
        if "shared_ray" in item.fixturenames or by_parameter or item.path.name == "test_local.py":
            item.add_marker(pytest.mark.xdist_group("ray"))
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared_ray():
    from headrace.cluster.local import local_ray
    from headrace.cluster.ray_internals import overridden

    with ExitStack() as stack:
        with overridden(stack.enter_context(forking_workers())):
            stack.enter_context(local_ray(cpus=6, store_bytes=400 << 20))
        yield sys.modules["ray"]


@pytest.fixture(autouse=True)
def _own_directory_and_import_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def compilations():
    """Grows by one for each compilation that JAX itself reports."""
    from jax import monitoring

    seen = []

    def listen(event, _seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    monitoring.register_event_duration_secs_listener(listen)
    yield seen
    monitoring.unregister_event_duration_listener(listen)
