"""How a Vulkan kernel is given its operands.

Binding 0 is a uniform buffer of parameters, 1 a word that the kernel sets if the driver cut a loop short, and the rest
are operands. That is up to eight storage buffers. Vulkan guarantees only four, so `with_buffers` fits code to a device.
"""

import struct

FIRST_BUFFER = 2  # the binding of the first operand
BUFFERS = 7  # the storage buffers for operands. If a kernel has more operands, several are copied into the last.
PARAMETER_WORDS = 256  # the size of the parameters, in words of 32 bits. The next three are places in them.
FIRST_BLOCK = 0  # a device limits the blocks in one dispatch, so a launch may take several
TWO = 1  # holds the number 2, where no compiler can see it
OPERANDS = 2  # the word of its binding at which each operand starts; then two words for each symbol, the low one first

_HEADER_WORDS = 5
_ACCESS_CHAIN, _DECORATE, _BINDING = 65, 71, 33  # SPIR-V's numbers for two instructions and a decoration


def with_buffers(code: bytes, count: int) -> bytes:
    """Change a SPIR-V module so that it uses only `count` buffers for operands. The last stands for all later ones.

    Kernels reach a buffer only through access chains, and find each operand in it by an offset among their parameters.
    """
    words, start = list(struct.unpack(f"<{len(code) // 4}I", code)), _HEADER_WORDS
    last, bindings, variables = FIRST_BUFFER + count - 1, {}, {}
    while start < len(words):
        length, opcode = divmod(words[start], 1 << 16)
        if opcode == _DECORATE and words[start + 2] == _BINDING:
            variable, binding = words[start + 1], words[start + 3]
            bindings[variable], variables[binding] = binding, variable
        elif opcode == _ACCESS_CHAIN and bindings.get(words[start + 3], 0) > last:
            words[start + 3] = variables[last]
        start += length
    return struct.pack(f"<{len(words)}I", *words)
