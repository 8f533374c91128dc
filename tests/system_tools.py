"""What tests need from the system beyond Python's packages. `.ci/run` installs it all, and allows no skip for it."""

import functools
import os
import platform
import shutil
import subprocess
import tempfile

import pytest

from stepwell.errors import RunError
from stepwell.runtime.gpu.vulkan import the_device


def lacking(tool):
    """Skip the running test and name the tool, or fail it where every tool should be installed."""
    if os.environ.get("STEPWELL_REQUIRE_TOOLS"):
        pytest.fail(f"needs {tool}, and STEPWELL_REQUIRE_TOOLS is set", pytrace=False)
    pytest.skip(f"needs {tool}")


def require_tool(*names):
    """Return the path of the first of some programs that is installed."""
    return next(filter(None, map(shutil.which, names)), None) or lacking(" or ".join(names))


@functools.cache
def _links(compiler):
    with tempfile.TemporaryDirectory() as folder:
        source = b"#include <stdio.h>\nint main(void) { return 0; }"
        return not subprocess.run([compiler, "-xc", "-"], input=source, cwd=folder, capture_output=True).returncode


def require_compiler(architecture=None):
    """Return the command of a C compiler that has its C library, by default for this machine."""
    is_native = architecture in (None, platform.machine())
    compiler = require_tool("cc", "gcc") if is_native else require_tool(f"{architecture}-linux-gnu-gcc")
    if not _links(compiler):
        lacking(f"the C library's headers for {compiler}")
    return [compiler] if is_native else [compiler, "-static"]


def require_vulkan():
    try:
        the_device()
    except RunError as error:
        lacking(f"a Vulkan driver, such as Mesa's: {error}")
