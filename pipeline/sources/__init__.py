"""Streams any input as Arrow tables under one schema."""
