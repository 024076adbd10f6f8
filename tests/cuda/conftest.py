import collections
import importlib.util
import os

import pytest

from sardonyx.cuda import open_device, toolchain

_MUST_HAVE_CARD = os.environ.get("SARDONYX_TEST_GPU") == "1"
if not _MUST_HAVE_CARD:  # the other tests expect a machine without one
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def triton():
    if not importlib.util.find_spec("triton") and not _MUST_HAVE_CARD:
        pytest.skip("the cuda extra is not installed: Triton is for Linux")


@pytest.fixture
def simulated(triton, monkeypatch):
    """The driver's stand-in, with two devices."""
    import simulator

    from sardonyx.cuda.runtime import device

    monkeypatch.setattr(device, "driver", driver := simulator.Driver())
    monkeypatch.setattr(toolchain, "compile_kernel", lambda source, *_: simulator.as_image(source))
    monkeypatch.setattr(toolchain, "_recent", collections.OrderedDict())
    open_one = device.Device.__init__

    def open_simulated(card, number):
        """What is collected after the test must not reach another driver."""
        open_one(card, number)
        release = card._release
        card._release = lambda *arguments: device.driver is driver and release(*arguments)

    monkeypatch.setattr(device.Device, "__init__", open_simulated)
    open_device.cache_clear()
    yield driver
    open_device.cache_clear()


@pytest.fixture
def real(triton):
    if not _MUST_HAVE_CARD:
        pytest.skip("it needs an NVIDIA GPU: run `make test-gpu` on a machine with one")
    open_device(0)


@pytest.fixture(params=["simulated", "real"])
def card(request):
    request.getfixturevalue(request.param)
    return request.param
