"""How a Vulkan kernel is given its operands.

Binding 0 is a uniform buffer of parameters, 1 a word that the kernel sets if the driver cut a loop short, and the rest
are operands. That is eight storage buffers, which every device allows.
"""

BUFFERS = 7  # the storage buffers for operands. If a kernel has more operands, several are copied into the last.
PARAMETER_WORDS = 256  # the size of the parameters, in words of 32 bits. The next three are places in them.
FIRST_BLOCK = 0  # a device limits the blocks in one dispatch, so a launch may take several
TWO = 1  # holds the number 2, where no compiler can see it
OPERANDS = 2  # the word of its binding at which each operand starts; then two words for each symbol, the low one first
