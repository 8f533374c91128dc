"""Save a job that failed, and replay it in this process: `python -m stepwell.driver.reproducer FILE`."""

import argparse
import hashlib
import pickle
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from stepwell.driver import cache


def save_reproducer(job: Any) -> str:
    """Write a failed job to a file, and return a line for the error message that says how to replay it."""
    data = pickle.dumps(job)
    name = f"{hashlib.sha256(data).hexdigest()[:16]}.job"
    try:
        path = _write(cache.folder() / "reproducers" / name, data)
    except OSError:
        try:
            path = _write(Path(tempfile.mkdtemp(prefix="stepwell-")) / name, data)
        except OSError as error:
            return f"No reproducer could be written: {error.strerror}. STEPWELL_CACHE_DIR sets their folder."
    return f"Reproduce it with: {shlex.join([sys.executable, '-m', 'stepwell.driver.reproducer', str(path)])}"


def _write(path: Path, data: bytes) -> Path:
    cache.make_private(path.parent)
    path.write_bytes(data)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Replay a compilation that failed. Trust the file as you would code.")
    parser.add_argument("file", type=Path)
    sys.setrecursionlimit(10_000)
    pickle.loads(parser.parse_args().file.read_bytes()).run(lambda step: print(step, flush=True))


if __name__ == "__main__":
    main()
