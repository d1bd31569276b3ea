"""Models that tests share, the `gpu` marker, a GREENROOM_HOME that is not the user's, and parallel runs."""

import os
from pathlib import Path

import pytest

from greenroom.errors import UserError
from greenroom.hardware.probe import probe
from greenroom.hub.catalogue import STARTER
from greenroom.hub.resolve import is_ready, resolve_model
from tests.support.tiny import write_tiny

MOST_PROCESSES = 4
PROCESS_BYTES = 6 << 30  # Granite in float32, for the accuracy tests

# The app's tests share its usual port, and the CUDA backend's share kernels that are slow to build.
TOGETHER = "tests/app/", "tests/backends/cuda/"


def pytest_addoption(parser):
    parser.addoption("--granite", type=Path, metavar="FILE", help="Granite as a Q8_0 GGUF, instead of converting it")
    parser.addoption("--no-cublas", action="store_true", help="multiply without it, as racecheck reports its kernels")


def pytest_configure(config):
    # The test models are too small for torch's threads to help, and on a busy PC their spinning costs minutes.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU and a CUDA build of torch")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """0 runs the tests in this process. With a GPU they must take turns, since each plan fills its free VRAM."""
    pc = probe()
    processes = min(MOST_PROCESSES, pc.physical_cores, pc.ram_free_bytes // PROCESS_BYTES)
    return processes if processes > 1 and not pc.usable_gpu else 0


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(config, items):
    """A file's tests run in one process, so that its fixtures are made once."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            file = item.nodeid.partition("::")[0]
            item.add_marker(pytest.mark.xdist_group(next(filter(file.startswith, TOGETHER), file)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")


@pytest.fixture(scope="session", autouse=True)
def greenroom_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GREENROOM_HOME", str(home))
        yield home


@pytest.fixture(scope="session", autouse=True)
def matrix_products(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--no-cublas"):
            patch.setattr("greenroom.backends.cuda.driver.CudaGpu.multiply", multiply_by_sums)
        yield


def multiply_by_sums(gpu, x, weights):
    return (x.float().unsqueeze(-2) * weights.float().unsqueeze(-3)).sum(-1)


@pytest.fixture(scope="session")
def granite(request, tmp_path_factory):
    """The starter model as a Q8_0 GGUF. It is converted once, into pytest's cache folder."""
    if given := request.config.getoption("--granite"):
        return given.resolve()
    cache = getattr(request.config, "cache", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GREENROOM_HOME", str(cache.mkdir("granite") if cache else tmp_path_factory.mktemp("granite")))
        if not is_ready(STARTER.name):
            request.getfixturevalue("granite_checkpoint")
        return resolve_model(STARTER.name)


@pytest.fixture(scope="session")
def granite_checkpoint():
    """The starter model's safetensors, in Hugging Face's cache."""
    from greenroom.hub.safetensors_download import fetch_safetensors

    try:
        return fetch_safetensors(STARTER.repository)
    except UserError as error:
        pytest.skip(f"Granite is not available: {error}")


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny") / "tiny-qwen4exp.gguf", "qwen4exp")


@pytest.fixture(scope="session")
def tiny_granite(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny") / "tiny-granitemoe.gguf", "granitemoe")
