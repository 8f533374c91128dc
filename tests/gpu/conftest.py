import pytest
from gpu import emulation
from helpers import compile_here

from stepwell.runtime.executable import find_runtime
from stepwell.targets import find_target, target_names

EMULATED = ("cuda:sm_80", "rocm:gfx942")
HARDWARE = [name for name in target_names() if name.startswith(("cuda:", "rocm:"))]


def pytest_generate_tests(metafunc):
    """A test that takes `target` runs on Vulkan, under emulation, and with `-m hardware` on the GPUs that are here."""
    if "target" in metafunc.fixturenames:
        emulated = metafunc.definition.get_closest_marker("emulated")
        names = [f"emulated {name}" for name in (emulated.args if emulated else EMULATED)]
        real = [pytest.param(name, marks=pytest.mark.hardware) for name in HARDWARE]
        metafunc.parametrize("target", [pytest.param("vulkan", marks=pytest.mark.vulkan), *names, *real], indirect=True)


@pytest.fixture
def emulated(monkeypatch):
    compile_here(monkeypatch)
    emulation.emulate(monkeypatch)


@pytest.fixture
def target(request):
    how, _, name = request.param.rpartition(" ")
    found = find_target(name)
    if how:
        request.getfixturevalue("emulated")
    elif name in HARDWARE and find_runtime(found.device).missing(found.requirements):
        pytest.skip(f"no GPU here runs {name}")
    return name
