"""Reads a checkpoint's weights into a transformers model."""
