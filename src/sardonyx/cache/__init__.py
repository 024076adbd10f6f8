"""Compiled programs on disk. Nothing here imports onnx or the compiler."""
