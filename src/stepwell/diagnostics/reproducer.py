"""Save a job that failed, and replay it in this process: `python -m stepwell.diagnostics.reproducer FILE ...`."""

import argparse
import hashlib
import os
import shlex
import sys
from pathlib import Path

import platformdirs

from stepwell.workers.job import Job, run


def save_reproducer(job: Job) -> str:
    """Return a line for the error message."""
    folder = Path(os.environ.get("STEPWELL_CACHE_DIR") or platformdirs.user_cache_dir("stepwell")) / "reproducers"
    path = folder / f"{hashlib.sha256(job.bytecode).hexdigest()[:16]}.mlirbc"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(job.bytecode)
    except OSError as error:
        return f"No reproducer could be written to {folder}: {error.strerror}. STEPWELL_CACHE_DIR sets that folder."
    command = [
        sys.executable,
        "-m",
        "stepwell.diagnostics.reproducer",
        str(path),
        job.target,
        str(job.opt_level),
        job.goal,
    ]
    return f"Reproduce it with: {shlex.join(command)}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Replay a compilation that failed.")
    parser.add_argument("file", type=Path)
    parser.add_argument("target")
    parser.add_argument("opt_level", type=int)
    parser.add_argument("goal")
    given = parser.parse_args()
    run(Job(given.file.read_bytes(), given.target, given.opt_level, given.goal), lambda stage: print(stage, flush=True))


if __name__ == "__main__":
    main()
