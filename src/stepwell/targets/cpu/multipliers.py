"""The multipliers that each processor has, besides FMA. A rate is a multiple of the same processor's for f32."""

from stepwell.codegen.llvm import Processor
from stepwell.ir.analysis.dots import BF16, Operands
from stepwell.lowering.multipliers.dot_products import DotProduct, PairProduct, SwappedDotProduct
from stepwell.lowering.multipliers.multiplier import Multiplier
from stepwell.lowering.multipliers.two_by_two import TwoByTwo
from stepwell.targets.cpu.amx.fallback import AMX
from stepwell.targets.cpu.amx.multiplier import Amx

_BYTES = Operands("i8", "i8", "i32", 4)
_UNSIGNED_LEFT, _UNSIGNED_RIGHT = _BYTES._replace(lhs="u8"), _BYTES._replace(rhs="u8")
# By the bits in a vector: the feature that `pmaddwd` needs, and its intrinsic.
_PAIR_PRODUCTS = {
    128: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    256: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    512: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}
_VNNI_FEATURES = {256: "avxvnni", 512: "avx512vnni"}
_AMX_BF16_RATE, _AMX_BYTES_RATE = 9, 17  # as a loop on operands in the cache ran on Emerald Rapids


def multipliers_of(processor: Processor, vector_bytes: int) -> tuple[Multiplier, ...]:
    """Those for bytes, and then those for bf16. Of each kind, the first takes any shape."""
    if processor.architecture == "x86_64":
        return (*_x86_bytes(processor, vector_bytes), *_x86_bf16(processor, vector_bytes))
    return tuple(_arm(processor)) if vector_bytes == 16 else ()


def _x86_bytes(processor: Processor, vector_bytes: int) -> list[Multiplier]:
    features, bits, lanes = processor.features, 8 * vector_bytes, vector_bytes // 4
    if _VNNI_FEATURES.get(bits) in features:
        intrinsic = f"llvm.x86.avx512.vpdpbusd.{bits}"
        return [
            DotProduct("vpdpbusd", _UNSIGNED_LEFT, lanes, 4, intrinsic=intrinsic),
            SwappedDotProduct("vpdpbusd", _UNSIGNED_RIGHT, lanes, 4, intrinsic=intrinsic),
            *([Amx(AMX, _UNSIGNED_LEFT, lanes, _AMX_BYTES_RATE)] if "amx-int8" in features and bits == 512 else []),
        ]
    feature, intrinsic = _PAIR_PRODUCTS[bits]  # and not the instruction on bytes, whose sums of pairs saturate
    types = [Operands("i16", rhs, "i32", 2) for rhs in ("i8", "i16") if feature in features]
    rate = 1 if bits == 512 else 2  # there its additions share the two ports that multiply
    return [PairProduct("pmaddwd", operands, lanes, rate, intrinsic=intrinsic) for operands in types]


def _x86_bf16(processor: Processor, vector_bytes: int) -> list[Multiplier]:
    if "avx512bf16" not in processor.features or vector_bytes != 64:
        return []
    has_amx = "amx-bf16" in processor.features
    # Intel's is slower than FMA. A level that names no maker is taken to want the instruction that it asks for.
    is_fast = processor.name.startswith(("znver", "x86-64")) and not has_amx
    in_vectors = DotProduct("vdpbf16ps", BF16, 16, 2 if is_fast else 0.75, intrinsic="llvm.x86.avx512bf16.dpbf16ps.512")
    return [in_vectors, *[Amx(AMX, BF16, 16, _AMX_BF16_RATE)] * has_amx]


def _arm(processor: Processor) -> list[Multiplier]:
    """The rates follow from Arm's own throughputs. Apple's cores gain nothing from bf16, nor from `smmla`."""
    features, gain = set(processor.features), 1 if processor.name.startswith("apple") else 2
    every = (
        ({"dotprod"}, DotProduct("sdot", _BYTES, 4, 4, intrinsic="llvm.aarch64.neon.sdot")),
        ({"dotprod", "i8mm"}, TwoByTwo("smmla", _BYTES, 4, 4 * gain, intrinsic="llvm.aarch64.neon.smmla")),
        ({"bf16"}, DotProduct("bfdot", BF16, 4, gain, intrinsic="llvm.aarch64.neon.bfdot")),
        ({"bf16"}, TwoByTwo("bfmmla", BF16, 4, gain * gain, intrinsic="llvm.aarch64.neon.bfmmla")),
    )
    return [multiplier for needed, multiplier in every if needed <= features]
