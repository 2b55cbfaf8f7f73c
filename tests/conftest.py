"""Without a GPU, Triton is interpreted, so the same cases run on CPU tensors.

Interpreting and compiling cannot share a process. The compile workers never interpret.
"""

import contextlib
import os
import shutil
import tempfile

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

KEPT_BYTES = 2**30


def pytest_addoption(parser):
    parser.addoption(
        "--emulate",
        choices=["sm_90", "sm_100"],
        help="run this GPU's CuTe kernels on the CPU, from their PTX",
    )


def pytest_configure(config):
    _isolate_files(config)
    os.environ["HYBRID_COMPILE"] = "wait"  # a test is about its plan's kernel, and not a stand-in
    if name := config.getoption("emulate"):
        _emulate(config, name)


def _emulate(config, name):
    if torch.cuda.is_available():
        raise pytest.UsageError("--emulate needs the GPU hidden: set CUDA_VISIBLE_DEVICES=")
    from tests.emulator.switch import emulating

    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(emulating(name))


def _isolate_files(config):
    """Keep the user's cache and tuning file out of it. Workers inherit the folder."""
    if "HYBRID_CACHE_DIR" not in os.environ:
        os.environ["HYBRID_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="hybrid-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["HYBRID_TUNING_FILE"] = os.path.join(os.environ["HYBRID_CACHE_DIR"], "untuned.json")


@pytest.fixture(scope="session", autouse=True)
def _interpreter():
    from tests.triton_kernels.interpreter import quick_interpreter
    from tests.triton_kernels.tensor_cores import even_sums

    with even_sums(), quick_interpreter():
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    torch.manual_seed(0)


def pytest_runtest_teardown():
    """Other workers share the GPU, and would run out of what this one keeps."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > KEPT_BYTES:
        torch.cuda.empty_cache()
