"""How a host function and a GPU's runtime call each other. The frame is the CPU's, with the device's addresses.

A piece of code is laid out as a saved file is. Its two blocks, either of which may be empty, are an object file for the
host and a module for the device. Its manifest has an `Interface` for each of its `hosts`, and its `kernels`.
"""

from dataclasses import dataclass

# A change in what one of these does gets a new version, so that code compiled earlier keeps running.
LAUNCH = "stepwell_gpu_launch_v1"  # (frame, the kernel's symbols and then its addresses, number of the launch)
CHECK = "stepwell_gpu_check_v1"  # (frame, address of a flag, number of the check)
MEASURE = "stepwell_gpu_measure_v1"  # (frame, address of values, first word of the frame, count, number)
COPY = "stepwell_gpu_copy_v1"  # (frame, bytes, source, destination)
TEST = "stepwell_gpu_test_v1"  # (frame, address of a flag) -> i1: whether it is set and the call has not stopped
FUNCTIONS = (LAUNCH, CHECK, MEASURE, COPY, TEST)


@dataclass(frozen=True)
class Interface:
    kernels: list[str]  # the name of each launch's kernel
    element_bytes: list[int]  # of each input, and then of each output
