"""Each precision beside f32, ONNX Runtime and OpenVINO: `python -m benchmarks.precision --help`."""

import argparse
import os

from benchmarks import models
from benchmarks.compare import compare
from benchmarks.report import table
from stepwell.runtime.cores import default_threads
from stepwell.runtime.cpu.features import host_features

TITLES = {
    "stepwell_compile": "Stepwell, f32",
    "onnxruntime_int8": "ONNX Runtime, int8",
    "openvino_int8": "OpenVINO, the same file",
    "stepwell_quantized_onnx": "Stepwell, the same file",
    "stepwell_int8": '`precision="int8"`',
    "stepwell_int4": '`precision="int4"`',
    "openvino_bf16": "OpenVINO, bf16 hint",
    "stepwell_bf16": '`precision="bf16"`',
}


def main():
    parser = argparse.ArgumentParser(description="Time models in lower precision, and give each one's error.")
    parser.add_argument("--models", nargs="+", default=list(models.MODELS))
    # Without the instructions, OpenVINO emulates bf16, and takes seconds for a call.
    usual = [name for name in TITLES if name != "openvino_bf16" or host_features().get("avx512bf16")]
    parser.add_argument("--engines", nargs="+", default=usual, choices=TITLES)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    rows = []
    for name in given.models:
        results = compare(name, given.engines, given.threads, given.rounds, tolerance=float("inf"))
        rows.append([name, *(f"{row['ms']:.2f} ({row['rms_error']:.3f})" for row in results.values())])
        print(*rows[-1], sep="  ", flush=True)
    print(table(["Milliseconds (error)", *(TITLES[engine] for engine in given.engines)], rows))


if __name__ == "__main__":
    main()
