"""Read and validate a model into onnx-ir."""
