"""How compiled code gives the NPU its commands. Every word is 64 bits.

    i64 command(words, count)

The words are the command's buffers, and then its numbers. A buffer is its memory, its type, its address, its rank,
its sizes, and its strides in elements. Memories, types and kinds are positions in the lists below, which only grow.
"""

MEMORIES = ("DRAM", "L1", "L2")  # also the memory spaces of memrefs
TYPES = {"f16": "float16", "f32": "float32", "i8": "int8", "i32": "int32"}
KINDS = ("relu", "gelu", "gelu_tanh", "silu", "add", "multiply")

# How many buffers each command has. The comment beside it lists the numbers that follow those.
COMMANDS = {
    "map": 1,  # whether it may be written; it makes an operand in DRAM known to the DMA engines
    "alloc": 0,  # memory, bytes; it returns the address
    "free": 1,
    "memcpy": 2,  # tag
    "wait": 0,  # tag
    "clear": 1,
    "matmul": 3,
    "conv2d": 3,  # two strides, two dilations, the padding above and to the left, its value
    "convert": 2,
    "activation": 2,  # kind
    "columnwise": 3,  # kind
}


def function(command: str) -> str:
    """The name of the runtime's function for a command.

    A change in what a command does gets a new version, so that code compiled earlier keeps running.
    """
    return f"stepwell_npu_{command}_v1"


LAUNCH = function("launch")  # (frame, kernel, words, number of the launch): runs a kernel, which gives the commands
FUNCTIONS = (LAUNCH, *map(function, COMMANDS))
