"""Attention and matrix kernels behind one interface, each beside a plain torch reference."""
