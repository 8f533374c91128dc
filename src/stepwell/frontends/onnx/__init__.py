"""Import an ONNX model as the `input` stage."""
