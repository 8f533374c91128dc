"""Quantize an ONNX file to int8 with ONNX Runtime's own tools, as it recommends."""

import logging

import torch

from stepwell.targets import find_target

CALIBRATION_IMAGES = 8


def quantize(source, destination, inputs, form="QDQ"):
    """A convolutional network statically, from images like its input, and a transformer dynamically."""
    import onnx
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    graph = onnx.load(source, load_external_data=False).graph
    # Without VNNI its sums of pairs saturate unless the weights have seven bits.
    options = {"per_channel": True, "reduce_range": "i16" in find_target("cpu").preferences.dots}
    if any(node.op_type == "Softmax" for node in graph.node):
        model = onnx.load(source)
        del model.graph.value_info[:]  # it rewrites Gemm, and then finds the stated shapes wrong
        quantization.quantize_dynamic(model, destination, op_types_to_quantize=["MatMul"], **options)
        return

    class Images(quantization.CalibrationDataReader):
        left = iter([{graph.input[0].name: torch.randn_like(inputs[0]).numpy()} for _ in range(CALIBRATION_IMAGES)])

        def get_next(self):
            return next(self.left, None)

    format, unsigned = quantization.QuantFormat[form], quantization.QuantType.QUInt8
    quantization.quantize_static(source, destination, Images(), format, activation_type=unsigned, **options)
