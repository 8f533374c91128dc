"""A stand-in for CUDA's and HIP's drivers that runs each kernel's LLVM IR on the host. It is test equipment only.

The runtime above the driver is the real one. `counting` says how much work the kernels do, which unlike a time is the
same in every run.
"""

import contextlib
import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
from gpu.emulated_driver import HostDriver
from system_tools import require_compiler

from stepwell.codegen import llvm as codegen
from stepwell.errors import RunError
from stepwell.runtime.cpu import linker
from stepwell.runtime.gpu.driver import DriverDevice
from stepwell.targets.cpu.machine import find_machine

_RENAMED = {
    "nvvm.read.ptx.sreg.tid.x": "thread",
    "amdgcn.workitem.id.x": "thread",
    "nvvm.read.ptx.sreg.ctaid.x": "block",
    "amdgcn.workgroup.id.x": "block",
    "nvvm.barrier.cta.sync.aligned.all": "barrier",
    "amdgcn.s.barrier": "barrier",
    "nvvm.shfl.sync.bfly.i32": "butterfly",
    "amdgcn.ds.bpermute": "permute",
    "nvvm.cp.async.commit.group": "commit",
    "nvvm.cp.async.wait.group": "wait",
}
_HELPERS = {
    "copy": "ptr, ptr, i32, i32",
    "ldmatrix": "ptr, ptr, i32",
    "mma": "ptr, ptr, i32",
    "mfma": "ptr, ptr, i32",
    "wgmma": "ptr, i32, i64, i64, i32, i32, i32",
    "wgmma_held": "ptr, i32, ptr, i64, i32, i32",
}


def _library():
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("emulator.c"), Path(folder, "emulator.so")
        subprocess.run(
            [
                *require_compiler(),
                "-O2",
                "-march=native",
                "-fno-strict-aliasing",
                "-shared",
                "-fPIC",
                source,
                "-o",
                built,
                "-lm",
            ],
            check=True,
        )
        library = ctypes.CDLL(built)
    library.emulate.restype = ctypes.c_char_p
    return library


def _spilled(name, types, first=0):
    """Store some of a function's arguments side by side, at `%name`."""
    lines = [f"%{name} = alloca [1024 x i8], align 16"]
    for n, type in enumerate(types):
        lines += [
            f"%{name}{n} = getelementptr {type}, ptr %{name}, i32 {n}",
            f"store {type} %a{first + n}, ptr %{name}{n}",
        ]
    return lines


def _body(name, result, types):
    """What stands for an intrinsic that needs more than a new name."""
    is_bf16, load = int("bf16" in name), [f"%r = load {result}, ptr %out, align 4", f"ret {result} %r"]
    if size := re.search(r"cp\.async\.c[ag]\.shared\.global\.(\d+)", name):
        read = "%a2" if len(types) == 3 else size[1]
        return [f"call void @emulated_copy(ptr %a0, ptr %a1, i32 {read}, i32 {size[1]})", "ret void"]
    if re.search(r"nvvm\.ex2\.approx\.ftz\.f(32)?$|amdgcn\.exp2\.f32", name):
        return ["%r = call float @emulated_exp2(float %a0)", "ret float %r"]
    if "ldmatrix" in name and ".x4." in name:
        return [
            *_spilled("out", []),
            f"call void @emulated_ldmatrix(ptr %out, ptr %a0, i32 {int('trans' in name)})",
            *load,
        ]
    for helper, count in (("mma.m16n8k16.row.col", 6), ("mfma.f32.16x16x16", 2)):
        if helper in name:
            spills = [*_spilled("in", types[:count]), *_spilled("out", types[count : 10 if count == 6 else 3], count)]
            return [*spills, f"call void @emulated_{helper.partition('.')[0]}(ptr %out, ptr %in, i32 {is_bf16})", *load]
    if shape := re.search(r"wgmma\.mma_async\S*m64n(\d+)k16.*1, 1, 1, (\d), (\d);", name):
        arguments = f"i32 {int(shape[1]) // 2}, i64 %a0, i64 %a1, i32 {shape[2]}, i32 {shape[3]}, i32 {is_bf16}"
        return [*_spilled("out", types[2:], 2), f"call void @emulated_wgmma(ptr %out, {arguments})", *load]
    if shape := re.search(r"wgmma\.mma_async\S*m64n(\d+)k16.*, 1, 1, 1, (\d);", name):  # with A in registers
        arguments = f"i32 {int(shape[1]) // 2}, ptr %in, i64 %a4, i32 {shape[2]}, i32 {is_bf16}"
        spills = [*_spilled("in", types[:4]), *_spilled("out", types[5:], 5)]
        return [*spills, f"call void @emulated_wgmma_held(ptr %out, {arguments})", *load]
    if "wgmma.wait_group" in name and result != "void":
        return [*_spilled("out", types), *load]
    assert re.search(r"wgmma\.(fence|commit_group|wait_group)|fence\.proxy", name), f"{name} is not emulated"
    return ["ret void"]


def _for_host(text):
    """The same IR with calls of the emulator, and for each kernel `run_<name>`, which takes an array of parameters."""
    text = re.sub(
        r" addrspace\(\d\)|(ptx|amdgpu)_kernel | #\d+|, !\w[\w.]* !\d+|^(attributes|target|!| *fence) ?.*$",
        "",
        text,
        flags=re.M,
    )
    text = re.sub(r" (immarg|noundef|noalias|readonly|writeonly|dso_local)(?=[ ,)])", "", text)
    text = re.sub(r" (initializes\(\(.*?\)\)|captures\(\w+\)|range\(.*?\))", "", text)
    added = {f"declare void @emulated_{name}({types})": None for name, types in _HELPERS.items()}
    added["declare float @emulated_exp2(float)"] = None
    bodies = {}

    def replace(call):
        result, name, arguments = call[1], call[2] or call[3], call[4]
        types = [re.match(r"<\d+ x \w+>|\w+", part)[0] for part in re.split(r", (?![^<(]*[>)])", arguments) if part]
        if name in _RENAMED:
            added[f"declare {result} @emulated_{_RENAMED[name]}({', '.join(types)})"] = None
            return f"call {result} @emulated_{_RENAMED[name]}({arguments})"
        number = bodies.setdefault((name, result), len(bodies))
        parameters = ", ".join(f"{type} %a{n}" for n, type in enumerate(types))
        added[
            "\n".join(
                [f"define internal {result} @stand_in_{number}({parameters}) {{", *_body(name, result, types), "}"]
            )
        ] = None
        return f"call {result} @stand_in_{number}({arguments})"

    text = re.sub(
        r'call ([^@\n]*?) (?:@llvm\.((?:nvvm|amdgcn)[\w.]+)|asm sideeffect "(.*?)", ".*?")\((.*)\)', replace, text
    )
    text = re.sub(r"^declare .*@llvm\.(nvvm|amdgcn).*$", "", text, flags=re.M)
    names = []
    for name, parameters in re.findall(r"^define void @(\w+)\((.*)\)", text, re.M):
        types, lines = [parameter.split()[0] for parameter in parameters.split(", ")], []
        for n, type in enumerate(types):
            lines += [
                f"%s{n} = getelementptr ptr, ptr %all, i32 {n}",
                f"%p{n} = load ptr, ptr %s{n}",
                f"%a{n} = load {type}, ptr %p{n}",
            ]
        call = f"call void @{name}({', '.join(f'{type} %a{n}' for n, type in enumerate(types))})"
        added["\n".join([f"define void @run_{name}(ptr %all) {{", *lines, call, "ret void", "}"])] = None
        names.append(f"run_{name}")
    return "\n".join([text, *added]), names


def _with_counts(text):
    """The same IR, in which each basic block ends by telling the emulator how many instructions it has."""
    lines, count = [], 0
    for line in text.splitlines():
        count += bool(re.match(r"  [%a-z]", line))
        if re.match(r"  (br|ret|switch|unreachable)\b", line):
            lines.append(f"  call void @emulated_work(i32 {count})")
            count = 0
        lines.append(line)
    return "\n".join([*lines, "declare void @emulated_work(i32)"])


class Launch(NamedTuple):
    """What one launch ran, in instructions of the optimized LLVM IR."""

    blocks: int
    work: int  # of all its threads together
    span: int  # of the thread that ran the most


_counts = []  # a list of launches for each `counting` that is open


@contextlib.contextmanager
def counting():
    """Give a list, to which each emulated launch adds its `Launch`."""
    _counts.append(launches := [])
    try:
        yield launches
    finally:
        _counts.pop()


class EmulatedDriver(HostDriver):
    def __init__(self):
        super().__init__()
        self._library = _library()

    def load(self, code):
        text, names = _for_host(_with_counts(code.decode()))
        processor = find_machine("").processor
        module = llvm.parse_assembly(codegen.with_helpers(text))
        library, wanted = self._library, {"shared_memory", *re.findall(r"@(emulated_\w+)", text)}
        imports = {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in wanted}
        counts = {name: len(list(module.get_function(name.removeprefix("run_")).arguments)) for name in names}
        machine = llvm.Target.from_triple(processor.triple).create_target_machine(
            processor.name, ",".join(f"+{name}" for name in processor.features if "bf16" not in name), 0, "pic", "small"
        )
        return linker.link([machine.emit_object(module)], names, imports), counts

    def run_kernel(self, address, blocks, threads, shared_bytes, parameters):
        if fault := self._library.emulate(ctypes.c_void_p(address), blocks, threads, shared_bytes, parameters):
            raise RunError(fault.decode())
        work, span = (ctypes.c_long.in_dll(self._library, f"{kind}_instructions").value for kind in ("total", "most"))
        for launches in _counts:
            launches.append(Launch(blocks, work, span))


@functools.cache
def device():
    return DriverDevice(EmulatedDriver(), 0)


def emulate(monkeypatch):
    """The compiler must run in this process."""
    monkeypatch.setattr("stepwell.runtime.gpu.in_place.DriverExecutable.best_of", lambda needs: needs[0])
    for vendor in ("cuda", "rocm"):
        monkeypatch.setattr(
            f"stepwell.runtime.gpu.{vendor}.{vendor.title()}Executable.open", staticmethod(lambda need: device())
        )
        target = f"stepwell.targets.gpu.{vendor}.{vendor.title()}Target"
        monkeypatch.setattr(f"{target}.device_code", lambda self, module: self.listing(module, "llvm-ir").encode())
