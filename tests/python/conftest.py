import functools
import os

import hypothesis
import pytest
import torch

import support
import tiny_models
from sprat.cli import main

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# Two threads still divide the work, and leave the other cores to other test processes.
os.environ.setdefault("OMP_NUM_THREADS", "2")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
torch.set_num_threads(2)

_PATHS = support.kernel_paths()
collect_ignore = [] if "cuda" in support.DEVICES else ["test_cuda.py", "test_hybrid_cuda.py"]


def pytest_report_header():
    return f"sprat kernel paths: {', '.join(_PATHS)}"


def pytest_collection_modifyitems(items):
    """The slowest tests start first, so that with several workers they end with the rest."""
    slow = [item for item in items if item.get_closest_marker("slow")]
    quick = [item for item in items if item not in slow]
    # pytest-xdist first deals each worker a quarter of its share, in order.
    hand = len(items) // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")) // 4
    for number, item in enumerate(slow):
        quick.insert(number * hand, item)
    items[:] = quick


@pytest.fixture(params=support.DEVICES)
def device(request):
    """Each device, on its best kernels."""
    return request.param


@pytest.fixture(params=list(_PATHS))
def path_device(request, monkeypatch):
    """The device of each kernel path, with that path selected."""
    device, environment = _PATHS[request.param]
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return device


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a tiny model of some kind."""

    @functools.cache
    def folder(kind):
        path = tmp_path_factory.mktemp(kind)
        tiny_models.build(kind).save_pretrained(path)
        return path

    return folder


@pytest.fixture
def in_process(capsys, monkeypatch):
    """Runs the command without the seconds that starting Python takes."""
    monkeypatch.setattr("sprat.cli.terminal.take_over_messages", lambda: None)

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
