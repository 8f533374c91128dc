"""The ways of running a model. Each returns a call that gives the result."""

import functools
import os

import torch


def eager(model, inputs, threads, onnx_file):
    return lambda: model(*inputs)


def inductor(model, inputs, threads, onnx_file):
    import torch._inductor.config

    torch._inductor.config.freezing = True
    return eager(torch.compile(model), inputs, threads, onnx_file)


def onnxruntime(model, inputs, threads, onnx_file):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(onnx_file, options, providers=["CPUExecutionProvider"])
    feed = {given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), inputs)}
    return lambda: session.run(None, feed)[0]


def openvino(model, inputs, threads, onnx_file, precision="f32"):
    os.environ["CI"] = "true"  # which turns its telemetry off
    import openvino as ov

    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = ov.Core().compile_model(onnx_file, "CPU", settings).create_infer_request()
    feed = [tensor.numpy() for tensor in inputs]
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def stepwell_compile(model, inputs, threads, onnx_file, precision="source"):
    import stepwell

    return eager(stepwell.compile(model, inputs, threads=threads, precision=precision), inputs, threads, onnx_file)


def stepwell_onnx(model, inputs, threads, onnx_file):
    import stepwell

    return eager(stepwell.compile(onnx_file, threads=threads), inputs, threads, onnx_file)


def stepwell_freeze(model, inputs, threads, onnx_file):
    return eager(
        torch.compile(model, backend="stepwell", options={"strict": True, "freeze": True}), inputs, threads, onnx_file
    )


def stepwell_live(model, inputs, threads, onnx_file):
    return eager(torch.compile(model, backend="stepwell", options={"strict": True}), inputs, threads, onnx_file)


ENGINES = {
    f.__name__: f
    for f in (eager, inductor, onnxruntime, openvino, stepwell_compile, stepwell_freeze, stepwell_live, stepwell_onnx)
}
LOWER_PRECISION = {
    "onnxruntime_int8": onnxruntime,
    "stepwell_quantized_onnx": stepwell_onnx,
    "stepwell_int8": functools.partial(stepwell_compile, precision="int8"),
    "openvino_int8": openvino,
    "stepwell_int4": functools.partial(stepwell_compile, precision="int4"),
    "openvino_bf16": functools.partial(openvino, precision="bf16"),
    "stepwell_bf16": functools.partial(stepwell_compile, precision="bf16"),
}
NEED_QUANTIZED = ("onnxruntime_int8", "openvino_int8", "stepwell_quantized_onnx")
NEED_ONNX = ("onnxruntime", "openvino", "stepwell_onnx", "openvino_bf16", *NEED_QUANTIZED)
