"""Checkpoints that were quantized before they were saved. docs/quantization.md describes them."""
