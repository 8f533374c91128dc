"""From an ONNX model to the `input` stage."""
