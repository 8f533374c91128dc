"""The number of threads that work is divided for, since a program does not know how many will run it."""

MANY_THREADS = 32
