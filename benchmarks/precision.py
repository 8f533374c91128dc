"""int8 beside ONNX Runtime's, and bf16 beside OpenVINO's: `python -m benchmarks.precision --help`."""

import argparse
import os

from benchmarks import models
from benchmarks.compare import compare
from benchmarks.report import table
from stepwell.runtime.cores import default_threads

TITLES = {
    "stepwell_compile": "Stepwell, f32",
    "onnxruntime_int8": "ONNX Runtime, int8",
    "openvino_int8": "OpenVINO, the same file",
    "stepwell_quantized_onnx": "Stepwell, the same file",
    "stepwell_int8": '`precision="int8"`',
    "openvino_bf16": "OpenVINO, bf16 hint",
    "stepwell_bf16": '`precision="bf16"`',
}


def main():
    parser = argparse.ArgumentParser(description="Time models in lower precision, and give each one's error.")
    parser.add_argument("--models", nargs="+", default=list(models.MODELS))
    parser.add_argument("--engines", nargs="+", default=list(TITLES), choices=TITLES)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    rows = []
    for name in given.models:
        results = compare(name, given.engines, given.threads, given.rounds, tolerance=float("inf"))
        rows.append([name, *(f"{row['ms']:.1f} ({row['rms_error']:.0e})" for row in results.values())])
        print(*rows[-1], sep="  ", flush=True)
    print(table(["Milliseconds (error)", *(TITLES[engine] for engine in given.engines)], rows))


if __name__ == "__main__":
    main()
