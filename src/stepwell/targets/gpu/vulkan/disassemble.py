"""A SPIR-V module as the text that `spirv-as` accepts. It knows only the instructions that this target emits."""

import struct
from collections.abc import Iterator

_MODULE = 5  # words of the header
# After the opcode and the name, a letter for each operand, of which the last repeats: t its type, r its result, i an
# id, n a number, s a string, c a constant, and a capital for a word of `_WORDS`.
_INSTRUCTIONS = """
    5 Name is; 10 Extension s; 11 ExtInstImport rs; 12 ExtInst triGi; 14 MemoryModel AM; 15 EntryPoint Eisi;
    16 ExecutionMode iXn; 17 Capability C; 19 TypeVoid r; 20 TypeBool r; 21 TypeInt rn; 22 TypeFloat rn;
    23 TypeVector rin; 28 TypeArray ri; 29 TypeRuntimeArray ri; 30 TypeStruct ri; 32 TypePointer rSi;
    33 TypeFunction ri; 41 ConstantTrue tr; 42 ConstantFalse tr; 43 Constant trc; 54 Function trNi; 56 FunctionEnd i;
    59 Variable trS; 61 Load tri; 62 Store i; 65 AccessChain tri; 71 Decorate iDn; 72 MemberDecorate inDn;
    224 ControlBarrier i; 240 AtomicAnd tri; 241 AtomicOr tri; 245 Phi tri; 246 LoopMerge iiN; 247 SelectionMerge iN;
    248 Label r; 249 Branch i; 250 BranchConditional i; 253 Return i
"""
_ON_VALUES = """
    109 ConvertFToU ConvertFToS ConvertSToF ConvertUToF UConvert SConvert FConvert; 124 Bitcast;
    128 IAdd FAdd ISub FSub IMul FMul UDiv SDiv FDiv UMod; 165 LogicalNotEqual LogicalOr LogicalAnd LogicalNot Select
    IEqual INotEqual UGreaterThan SGreaterThan UGreaterThanEqual SGreaterThanEqual ULessThan SLessThan ULessThanEqual
    SLessThanEqual FOrdEqual FUnordEqual FOrdNotEqual FUnordNotEqual FOrdLessThan FUnordLessThan FOrdGreaterThan
    FUnordGreaterThan FOrdLessThanEqual FUnordLessThanEqual FOrdGreaterThanEqual;
    194 ShiftRightLogical ShiftRightArithmetic ShiftLeftLogical BitwiseOr BitwiseXor BitwiseAnd Not
"""
_FORMS = {int(opcode): (name, form) for opcode, name, form in map(str.split, _INSTRUCTIONS.split(";"))}
for _first, *_names in map(str.split, _ON_VALUES.split(";")):
    _FORMS |= {opcode: (name, "tri") for opcode, name in enumerate(_names, int(_first))}
_WORDS = {
    "A": {0: "Logical"},
    "B": {26: "WorkgroupId", 27: "LocalInvocationId"},
    "C": {1: "Shader", 10: "Float64", 11: "Int64"},
    "D": {2: "Block", 6: "ArrayStride", 11: "BuiltIn", 33: "Binding", 34: "DescriptorSet", 35: "Offset"},
    "E": {5: "GLCompute"},
    "G": {2: "RoundEven", 8: "Floor", 9: "Ceil", 31: "Sqrt", 50: "Fma"},
    "M": {1: "GLSL450"},
    "N": {0: "None"},
    "S": {1: "Input", 2: "Uniform", 4: "Workgroup", 7: "Function", 12: "StorageBuffer"},
    "X": {17: "LocalSize"},
}


def disassemble(code: bytes) -> str:
    return "".join(f"{line}\n" for line in _lines(code))


def _lines(code: bytes) -> Iterator[str]:
    words, start, formats = struct.unpack(f"<{len(code) // 4}I", code), _MODULE, {}
    while start < len(words):
        count, opcode = divmod(words[start], 1 << 16)
        (name, form), at, result = _FORMS[opcode], start + 1, ""
        if name in ("TypeInt", "TypeFloat"):
            letters = "fd" if name == "TypeFloat" else "iq" if words[start + 3] else "IQ"
            formats[words[start + 1]] = f"<{letters[words[start + 2] == 64]}"
        parts, kinds = [f"Op{name}"], iter(form)
        while at < start + count:
            kind, word = "B" if parts[-1] == "BuiltIn" else next(kinds, form[-1]), words[at]
            if kind == "s":
                text = code[4 * at : code.index(0, 4 * at)].decode()
                parts.append(f'"{text}"')
                at += len(text) // 4
            elif kind == "c":
                parts.append(repr(*struct.unpack_from(formats[words[start + 1]], code, 4 * at)))
                at = start + count
            elif kind == "r":
                result = f"%{word} = "
            else:
                parts.append(f"%{word}" if kind in "ti" else str(word) if kind == "n" else _WORDS[kind][word])
            at += 1
        yield result + " ".join(parts)
        start += count
