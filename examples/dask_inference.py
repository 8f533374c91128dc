"""Batch inference on a Dask cluster: `python dask_inference.py PROGRAM INPUT.npy OUTPUT.npy [SCHEDULER]`.

The program must have one input and one result, both with an open first dimension. The workers need Stepwell and a
processor that can run the program, but no framework.
"""

import sys

import numpy as np
from distributed import Client

import stepwell

BATCH = 64


def call(program, batch):
    return program(batch)


def predict(client, program, rows):
    program.threads = 1  # Dask keeps the cores busy, with a task on each
    (shared,) = client.scatter([program], broadcast=True, hash=False)  # it is pickled once, and not with each task
    batches = [rows[start : start + BATCH] for start in range(0, len(rows) or 1, BATCH)]
    return np.concatenate(client.gather([client.submit(call, shared, batch) for batch in batches]))


if __name__ == "__main__":
    path, source, destination, *scheduler = sys.argv[1:]
    with Client(*scheduler) as client:
        np.save(destination, predict(client, stepwell.load(path), np.load(source)))
