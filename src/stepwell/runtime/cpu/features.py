"""The instructions that this machine's processor has, under LLVM's names."""

import ctypes
import sys

import llvmlite.binding as llvm

AT_HWCAP, AT_HWCAP2 = 16, 26
ARCH_PRCTL, REQUEST_STATE, TILE_DATA = 158, 0x1023, 18  # the system call that asks for AMX, and its arguments
# For each feature of Arm's, the entry of Linux's auxiliary vector that reports it, and its bit there.
ARM_CAPABILITIES = {
    "fp-armv8": (AT_HWCAP, 0),
    "neon": (AT_HWCAP, 1),
    "crc": (AT_HWCAP, 7),
    "lse": (AT_HWCAP, 8),
    "fullfp16": (AT_HWCAP, 10),
    "sha3": (AT_HWCAP, 17),
    "dotprod": (AT_HWCAP, 20),
    "sve": (AT_HWCAP, 22),
    "sve2": (AT_HWCAP2, 1),
    "i8mm": (AT_HWCAP2, 13),
    "bf16": (AT_HWCAP2, 14),
}


def host_features() -> dict[str, bool]:
    """Say for each feature whether it is there. On Arm Linux LLVM leaves some out, so the kernel is asked too."""
    features = dict(llvm.get_host_cpu_features())
    if sys.platform == "linux" and llvm.get_process_triple().startswith("aarch64"):
        for name in ("dotprod", "i8mm", "bf16"):
            entry, bit = ARM_CAPABILITIES[name]
            features[name] = bool(_auxiliary_value(entry) >> bit & 1)
    return features


def may_use_amx() -> bool:
    """Ask Linux to let this process use AMX, on a processor that has it."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(ARCH_PRCTL, REQUEST_STATE, TILE_DATA)


def _auxiliary_value(entry: int) -> int:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return int(getauxval(ctypes.c_ulong(entry)))
