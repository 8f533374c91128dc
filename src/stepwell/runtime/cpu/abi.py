"""How generated code and the CPU runtime call each other. Every word is 64 bits.

    void main(frame)                          a host function; `prepare` is the other
    void main_query(symbols, answers)         answers: most tiles, scratch bytes, arena bytes, then dimensions
    void kernel(words, first, last, scratch)  words: its symbols, then the addresses of its inputs and outputs

A frame is an array of words. `threads.ll` knows the same layout.
"""

ENTRY = 0  # the host function
TEAM = 1  # the threads, or 0 to run on the caller's alone
WEIGHTS = 2  # a table of addresses
ARENA = 3
SCRATCH = 4
SCRATCH_STRIDE = 5  # from one thread's scratch to the next
TIMES = 6  # where each launch adds its nanoseconds, or 0
STATUS = 7  # the number of the first check that failed, from 1. No kernel is launched after it.
ARGUMENTS = 8  # the symbols, and the addresses of the inputs and of the outputs

# A change in what one of these does gets a new version, so that code compiled earlier keeps running.
LAUNCH = "stepwell_launch_v1"  # (frame, kernel, words, tiles, number of the launch)
CHECK = "stepwell_check_v1"  # (frame, i8 whether it holds, number of the check)
