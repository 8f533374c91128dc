"""The first function that C calls. It is compiled for any processor of its architecture, and refuses a lesser one."""

from stepwell.codegen.llvm import Processor
from stepwell.runtime.cpu import abi
from stepwell.targets.cpu.standalone.glue import UNCHECKED_OPEN
from stepwell.targets.cpu.standalone.interface import Status

# Bits of `__cpu_model`, in which libgcc and compiler-rt keep what `__builtin_cpu_supports` reads.
_X86_BITS = {"avx": 9, "avx2": 10, "fma": 14, "avx512f": 15, "bmi": 16, "bmi2": 17}
_X86_BITS |= {"avx512vl": 20, "avx512bw": 21, "avx512dq": 22, "avx512cd": 23}


def guard(name: str, processor: Processor) -> str:
    if processor.architecture == "x86_64":
        mask = sum(1 << _X86_BITS[feature] for feature in processor.features if feature in _X86_BITS)
        baseline, declarations = "x86-64", "@__cpu_model = external hidden global [4 x i32]\n"
        declarations += "declare hidden i32 @__cpu_indicator_init()"
        test = f"""call i32 @__cpu_indicator_init()
          %features = load i32, ptr getelementptr (i32, ptr @__cpu_model, i64 3)
          %found = and i32 %features, {mask}
          %fits = icmp eq i32 %found, {mask}"""
    else:
        baseline, declarations = "generic", "declare i32 @prctl(i32, ...)"
        test = f"""%answer = call i32 (i32, ...) @prctl(i32 {abi.SVE_GET_LENGTH})
          %failed = icmp slt i32 %answer, 0
          %length = and i32 %answer, 65535
          %bytes = select i1 %failed, i32 0, i32 %length
          %fits = icmp uge i32 %bytes, {processor.least_sve_bits // 8}"""
    return f"""{declarations}
        declare i32 @{UNCHECKED_OPEN}(ptr, i32, ptr)
        define i32 @{name}(ptr %path, i32 %threads, ptr %model) "target-cpu"="{baseline}" "target-features"="" {{
          store ptr null, ptr %model
          {test}
          br i1 %fits, label %open, label %refuse
        open:
          %status = call i32 @{UNCHECKED_OPEN}(ptr %path, i32 %threads, ptr %model)
          ret i32 %status
        refuse:
          ret i32 {Status.WRONG_PROCESSOR.value}
        }}"""
