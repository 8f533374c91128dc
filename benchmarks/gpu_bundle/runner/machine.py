"""What this machine has: its software and its GPU, for the report, and which targets it runs."""

import importlib
import importlib.metadata
import platform
import shutil
import subprocess
from contextlib import suppress

import torch

from stepwell.errors import RunError
from stepwell.runtime.cores import available_cpus
from stepwell.runtime.executable import find_runtime

PACKAGES = ("torch", "triton", "numpy", "llvmlite", "cuda-bindings", "wgpu", "xxhash")
BINDINGS = {"cuda": "cuda.bindings.driver", "vulkan": "wgpu.backends.wgpu_native"}  # neither import opens a device


def _version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def software():
    versions = {package: _version(package) for package in PACKAGES}
    return {"system": platform.platform(), "cpus": available_cpus(), "python": platform.python_version(), **versions}


def import_bindings(targets):
    """Import once what each forked job would. `survey` reports any that cannot be imported."""
    for device in BINDINGS.keys() & {target["device"] for target in targets.values()}:
        with suppress(Exception):
            importlib.import_module(BINDINGS[device])


def _nvidia_state():
    fields = "name,driver_version,memory.total,clocks.max.sm,power.limit"
    return subprocess.run(
        ["nvidia-smi", f"--query-gpu={fields}", "--format=csv"], capture_output=True, text=True
    ).stdout


def survey(targets, channel):
    """Send PyTorch's GPU, and for each target that cannot run here the reason. Only a forked job may call this."""
    obstacles, devices = {}, {}
    for name, target in targets.items():
        host, need = target["requirements"]
        try:
            devices[name] = getattr(find_runtime(target["device"]).open(need), "name", need)
        except RunError as error:
            obstacles[name] = f"{name} cannot run here: {error}"
        if host != platform.machine():
            obstacles[name] = f"the bundle was built on {host}, and this machine is {platform.machine()}"
    channel.send(obstacles=obstacles, devices=devices)
    if torch.cuda.is_available():
        channel.send(pytorch_gpu=torch.cuda.get_device_name(), free_bytes=torch.cuda.mem_get_info()[0])
    channel.send(status="right", **{"nvidia_smi": _nvidia_state()} if shutil.which("nvidia-smi") else {})
