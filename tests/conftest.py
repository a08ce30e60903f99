import dataclasses
import os

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers, and the programs that they start, share the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """Outside debug mode the interpreter works out an overflow check for each integer sum, and then ignores it."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """Each test starts with nothing stored, nothing planned and the default policy."""
    import wgpui_kernels as kernels
    from wgpui_kernels import dispatch

    monkeypatch.setenv("WGPUI_HOME", str(tmp_path / "home"))
    dispatch.reset()
    with kernels.use("auto"):
        yield tmp_path / "home"


@pytest.fixture
def strict_fp32():
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    yield
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before
