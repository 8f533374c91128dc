"""How a Vulkan kernel is given its operands.

Binding 0 is a uniform buffer of parameters, 1 a word that the kernel sets if the driver cut a loop short, and the rest
are operands. That is eight storage buffers, which every device allows.
"""

BUFFERS = 7  # of operands. If a kernel has more, several are copied into the last.
PARAMETER_WORDS = 256  # of 32 bits:
FIRST_BLOCK = 0  # a device limits the blocks in one dispatch, so a launch may take several
TWO = 1  # that number, where no compiler can see it
OPERANDS = 2  # the word of its binding at which each operand starts; then two words for each symbol, the low one first
