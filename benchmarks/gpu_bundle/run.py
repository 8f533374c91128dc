"""Check and time the programs in this folder on this machine's GPU. `python run.py --help` lists the options."""

import sys
import time
from pathlib import Path

if __name__ == "__main__":
    start, folder = time.monotonic(), Path(__file__).resolve().parent
    if sys.version_info < (3, 11):  # noqa: UP036  (nothing installs this script, so nothing else would check)
        sys.exit("Stepwell's runtime needs Python 3.11 or later")
    sys.path.insert(0, str(folder))
    sys.path.append(str(folder / "benchmarks/gpu_bundle/runner/stand_ins"))  # last, so that a real package wins
    from benchmarks.gpu_bundle.runner.main import main

    sys.exit(main(folder, sys.argv[1:], start))
