"""Loads transformers' models, and adapts them to a flat batch and the kernels."""
