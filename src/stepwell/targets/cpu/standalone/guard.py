"""The first function that C calls. It is compiled for any processor of its architecture, and refuses a lesser one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from stepwell.codegen.llvm import Processor
from stepwell.runtime.cpu import abi
from stepwell.runtime.cpu.features import ARM_CAPABILITIES
from stepwell.targets.cpu.standalone.glue import UNCHECKED_OPEN
from stepwell.targets.cpu.standalone.interface import Status

_Place = TypeVar("_Place")
_EAX, _EBX, _ECX, _EDX = range(4)
# By leaf, subleaf and register of `cpuid`, the bit that reports each feature.
_CPUID_BITS = {
    (1, 0, _EDX): {"cx8": 8, "cmov": 15, "mmx": 23, "fxsr": 24, "sse": 25, "sse2": 26},
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "crc32": 20, "movbe": 22}
    | {"popcnt": 23, "xsave": 26, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30}
    | {"avx512vl": 31},
    (7, 0, _ECX): {"avx512vnni": 11},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (0x80000001, 0, _ECX): {"sahf": 0, "lzcnt": 5},
    (0x80000001, 0, _EDX): {"64bit": 29},
}
X86_CAPABILITIES = {name: (place, bit) for place, bits in _CPUID_BITS.items() for name, bit in bits.items()}
_X86_64_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")  # which every later level implies
_OSXSAVE = 1 << 27  # in ecx of leaf 1: the system lets `xgetbv` run
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE6}  # the bits of XCR0 by which the system says that it saves them

# LLVM has no intrinsic for `cpuid`, and llvmlite assembles text only for the host. So these functions are machine code.
_MACHINE_CODE = {
    "void @stepwell_cpuid(i32, i32, ptr)": (
        "53 4989d0"  # push rbx; mov r8, rdx
        "89f8 89f1 0fa2"  # mov eax, edi; mov ecx, esi; cpuid
        "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx at r8
        "5b c3"  # pop rbx; ret
    ),
    "i32 @stepwell_xcr0()": "31c9 0f01d0 c3",  # xor ecx, ecx; xgetbv; ret
}


class _Checks:
    """The LLVM IR of some tests in a row, each of which jumps to `%refuse` if it fails."""

    def __init__(self) -> None:
        self.declarations: list[str] = []
        self.lines: list[str] = []

    def value(self, instruction: str) -> str:
        """Append an instruction, and return the name of its result."""
        self.lines.append(f"%value{len(self.lines)} = {instruction}")
        return f"%value{len(self.lines) - 1}"

    def require(self, comparison: str) -> None:
        holds, label = self.value(f"icmp {comparison}"), f"passed{len(self.lines)}"
        self.lines.append(f"br i1 {holds}, label %{label}, label %refuse\n{label}:")

    def require_bits(self, type: str, word: str, mask: int) -> None:
        self.require(f"eq {type} {self.value(f'and {type} {word}, {mask}')}, {mask}")


def guard(name: str, processor: Processor) -> str:
    """Return the LLVM IR of a function that opens a model if this processor has every feature that its code uses."""
    is_x86 = processor.architecture == "x86_64"
    checks, baseline = (_x86_checks(processor), "x86-64") if is_x86 else (_arm_checks(processor), "generic")
    declarations, tests = "\n".join(checks.declarations), "\n".join(checks.lines)
    return f"""{declarations}
        declare i32 @{UNCHECKED_OPEN}(ptr, i32, ptr)
        define i32 @{name}(ptr %path, i32 %threads, ptr %model) "target-cpu"="{baseline}" "target-features"="" {{
          store ptr null, ptr %model
          {tests}
          %status = call i32 @{UNCHECKED_OPEN}(ptr %path, i32 %threads, ptr %model)
          ret i32 %status
        refuse:
          ret i32 {Status.WRONG_PROCESSOR.value}
        }}"""


def _masks(features: Iterable[str], capabilities: Mapping[str, tuple[_Place, int]]) -> dict[_Place, int]:
    """Gather the bits of some features by the word that holds them."""
    masks: dict[_Place, int] = defaultdict(int)
    for place, bit in map(capabilities.__getitem__, features):
        masks[place] |= 1 << bit
    return masks


def _x86_checks(processor: Processor) -> _Checks:
    checks, features = _Checks(), processor.required
    for signature, digits in _MACHINE_CODE.items():
        code = bytes.fromhex(digits)
        body = f'[{len(code)} x i8] c"' + "".join(f"\\{byte:02x}" for byte in code) + '"'
        checks.declarations.append(f"define {signature} naked noinline prologue {body} {{ unreachable }}")
    registers = checks.value("alloca [4 x i32]")

    def cpuid(leaf: int, subleaf: int, register: int) -> str:
        checks.lines.append(f"call void @stepwell_cpuid(i32 {leaf}, i32 {subleaf}, ptr {registers})")
        return checks.value(f"load i32, ptr {checks.value(f'getelementptr i32, ptr {registers}, i32 {register}')}")

    implied = _X86_64_V2 if processor.name.startswith("x86-64-v") else ()
    for (leaf, subleaf, register), mask in _masks((*features, *implied), X86_CAPABILITIES).items():
        # The first leaf of a range gives its last. One beyond that answers with another's bits.
        checks.require(f"uge i32 {cpuid(leaf & 0x80000000, 0, _EAX)}, {leaf}")
        checks.require_bits("i32", cpuid(leaf, subleaf, register), mask)
    if saved := max((mask for name, mask in _SAVED_REGISTERS.items() if name in features), default=0):
        checks.require_bits("i32", cpuid(1, 0, _ECX), _OSXSAVE)
        checks.require_bits("i32", checks.value("call i32 @stepwell_xcr0()"), saved)
    return checks


def _arm_checks(processor: Processor) -> _Checks:
    checks = _Checks()
    checks.declarations += ["declare i64 @getauxval(i64)", "declare i32 @prctl(i32, ...)"]
    # A host also lists features that LLVM never selects by itself, such as those for ciphers.
    for entry, mask in _masks(filter(ARM_CAPABILITIES.__contains__, processor.features), ARM_CAPABILITIES).items():
        checks.require_bits("i64", checks.value(f"call i64 @getauxval(i64 {entry})"), mask)
    if processor.least_sve_bits:
        answer = checks.value(f"call i32 (i32, ...) @prctl(i32 {abi.SVE_GET_LENGTH})")
        checks.require(f"sge i32 {answer}, 0")
        checks.require(f"uge i32 {checks.value(f'and i32 {answer}, 65535')}, {processor.least_sve_bits // 8}")
    return checks
