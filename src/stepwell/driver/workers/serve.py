"""A worker process: `python -m stepwell.driver.workers.serve SOCKET STEP_FILE IDLE_SECONDS`."""

import faulthandler
import gc
import math
import os
import pickle
import sys
import time
import traceback
from multiprocessing.connection import Connection

from stepwell.codegen.llvm import configure_process
from stepwell.driver.workers.job import PART, Job
from stepwell.driver.workers.step import Step
from stepwell.errors import InputError, InvalidModelError, StepwellError, UnsupportedError
from stepwell.ir.mlir.context import context

QUIET_SECONDS = 0.1


def serve(connection: Connection, step_file: int, idle_seconds: float) -> None:
    """Answer each job with some of its steps as they start, and then its outcome or its error.

    Waking the caller for every pass of every kernel would slow both. So the latest step is also kept in a file, which
    the caller reads if the job fails.
    """
    while connection.poll(idle_seconds):
        job, limit = connection.recv()
        told, quiet = -math.inf, QUIET_SECONDS if isinstance(job, Job) and job.goal == PART else 0

        def announce(step: Step) -> None:
            nonlocal told
            os.pwrite(step_file, pickle.dumps(step), 0)
            if time.monotonic() - told < quiet:
                return
            told = time.monotonic()
            # The caller enforces the limit. This ends a worker that hangs after its caller is gone.
            faulthandler.dump_traceback_later(limit + 5, exit=True)
            connection.send(("step", step))

        try:
            connection.send(("done", job.run(announce)))
        except (InputError, InvalidModelError, UnsupportedError) as error:
            connection.send(("refused", error))
        except Exception as error:
            connection.send(
                ("failed", str(error) if isinstance(error, StepwellError) else traceback.format_exc(limit=-3))
            )
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    faulthandler.enable()
    sys.setrecursionlimit(10_000)  # a fused body is evaluated recursively
    gc.set_threshold(50_000)  # passes make many small objects, and few cycles
    configure_process()
    context()
    try:
        serve(Connection(int(sys.argv[1])), int(sys.argv[2]), float(sys.argv[3]))
    finally:
        os._exit(0)  # also when the caller has closed its end
