"""Writes a policy as an ONNX file, for programs that have no JAX."""
