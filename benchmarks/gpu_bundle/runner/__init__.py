"""The part of a bundle that runs on the machine with the GPU. What it does only on CUDA has never run on a GPU."""
