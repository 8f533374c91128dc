"""Write a kernel's loops, for each family of kernels, as its schedule says."""
