"""The multipliers that each processor has, besides FMA."""

from stepwell.codegen.llvm import Processor
from stepwell.ir.analysis.dots import Operands
from stepwell.lowering.multipliers.dot_products import DotProduct, PairProduct, SwappedDotProduct
from stepwell.lowering.multipliers.multiplier import Multiplier

# By the bits in a vector: the feature that `pmaddwd` needs, and its intrinsic.
_PAIR_PRODUCTS = {
    128: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    256: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    512: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}
_VNNI_FEATURES = {256: "avxvnni", 512: "avx512vnni"}


def dot_products(processor: Processor, vector_bytes: int) -> tuple[Multiplier, ...]:
    """The best instruction for bytes, and then the one for bf16, of those that the processor has."""
    features, bits, lanes = processor.features, 8 * vector_bytes, vector_bytes // 4
    multipliers: list[Multiplier] = []
    if processor.architecture != "x86_64":
        if "dotprod" in features and bits == 128:
            multipliers.append(
                DotProduct("sdot", Operands("i8", "i8", "i32", 4), lanes, 4, intrinsic="llvm.aarch64.neon.sdot")
            )
        return tuple(multipliers)
    if _VNNI_FEATURES.get(bits) in features:
        intrinsic = f"llvm.x86.avx512.vpdpbusd.{bits}"
        multipliers.append(DotProduct("vpdpbusd", Operands("u8", "i8", "i32", 4), lanes, 4, intrinsic=intrinsic))
        multipliers.append(SwappedDotProduct("vpdpbusd", Operands("i8", "u8", "i32", 4), lanes, 4, intrinsic=intrinsic))
    elif _PAIR_PRODUCTS[bits][0] in features:  # and not the instruction on bytes, whose sums of pairs saturate
        intrinsic = _PAIR_PRODUCTS[bits][1]
        for rhs in ("i8", "i16"):
            multipliers.append(PairProduct("pmaddwd", Operands("i16", rhs, "i32", 2), lanes, 2, intrinsic=intrinsic))
    if "avx512bf16" in features and bits == 512:
        intrinsic = "llvm.x86.avx512bf16.dpbf16ps.512"
        multipliers.append(DotProduct("vdpbf16ps", Operands("bf16", "bf16", "f32", 2), lanes, 2, intrinsic=intrinsic))
    return tuple(multipliers)
