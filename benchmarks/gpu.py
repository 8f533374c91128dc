"""Build a GPU bundle for this machine's own GPU, and run it here.

Since the compiler is at hand, the models are also timed under `torch.compile` with Stepwell as its backend.
"""

import subprocess
import sys

import torch

from benchmarks.gpu_bundle.build import build_as_asked, make_parser

# The runner forks, so it needs a process that has not used the GPU. The bundle's own script would hide the compiler.
RUN = "import sys; from benchmarks.gpu_bundle.runner.main import main; sys.exit(main(sys.argv[1], sys.argv[2:]))"


def main():
    parser = make_parser(__doc__, "rocm" if torch.version.hip else "cuda", "build/gpu-check")
    parser.add_argument("--budget", default="3600", help="the seconds for the run (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile, with either backend")
    given = parser.parse_args()
    if not torch.cuda.is_available() and given.targets != ["vulkan"]:
        raise SystemExit("PyTorch sees no GPU, so there is nothing to compare with")
    build_as_asked(given)
    # A Vulkan driver may compile the kernels in the first call, which then takes long.
    options = ["--out", f"{given.folder}.json", "--budget", given.budget, "--patience", "120"]
    options += ["--until", "timings"] if given.quick else ["--backend"]
    raise SystemExit(subprocess.run([sys.executable, "-c", RUN, given.folder, *options]).returncode)


if __name__ == "__main__":
    main()
