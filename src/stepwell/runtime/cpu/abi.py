"""How generated code and the CPU runtime call each other. Every word is 64 bits.

    void main(frame)                          a host function; `prepare` is the other
    void main_query(symbols, answers)         answers: most tiles, scratch bytes, arena bytes, then dimensions
    void kernel(words, first, last, scratch)  words: its symbols, then the addresses of its inputs and outputs

A frame is an array of words. `threads.ll` knows the same layout.

A measurement writes some symbols into the frame and stops the call. The caller makes room for the new sizes, keeping
what the arena holds, and calls again with the same status: everything up to that measurement is then skipped.
"""

COUNTS = -8  # read only with `TIMES`: where each launch writes the most tiles that it has, or 0
ENTRY = 0  # the host function
TEAM = 1  # the threads, or 0 to run on the caller's alone
WEIGHTS = 2  # a table of addresses
ARENA = 3
SCRATCH = 4
SCRATCH_STRIDE = 5  # from one thread's scratch to the next
TIMES = 6  # where each launch adds its nanoseconds, or 0
STATUS = 7  # 0, or the number of the check or measurement that stopped the call, from 1. Nothing runs unless it is 0.
# A device's runtime that will raise an error of its own sets it to -1, and `interrupts.py` has another such value.
ARGUMENTS = 8  # the symbols, and the addresses of the inputs and of the outputs

# A change in what one of these does gets a new version, so that code compiled earlier keeps running.
LAUNCH = "stepwell_launch_v2"  # (frame, kernel, words, tiles, fine tiles, number of the launch)
COARSE_LAUNCH = "stepwell_launch_v1"  # the same without fine tiles
CHECK = "stepwell_check_v1"  # (frame, i8 whether it holds, number of the check)
MEASURE = "stepwell_measure_v1"  # (frame, values, first word of the frame to write, count, number of the measurement)
COPY = "stepwell_copy_v1"  # (frame, bytes, source, destination)
TEST = "stepwell_test_v1"  # (frame, i8 flag) -> i1: whether the flag is set and the call has not stopped
FUNCTIONS = (COARSE_LAUNCH, LAUNCH, CHECK, MEASURE, COPY, TEST)

# A team is groups of words: some of its own, and then some for each seat. `threads.ll` has the fields.
GROUP_WORDS = 16
HEADER_GROUPS = 4
SEAT_GROUPS = 2
SCRATCH_ALIGNMENT = 4096  # between threads' scratch, so that no prefetcher strays from one into the next

# The number of Linux's futex system call, on each architecture.
FUTEX_CALLS = {"x86_64": 202, "aarch64": 98}
SVE_GET_LENGTH = 51  # for `prctl`
