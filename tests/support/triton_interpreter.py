"""Makes Triton's interpreter round as a card does."""

import numpy as np
import pytest


@pytest.fixture
def rowwise_dot(monkeypatch):
    """A card sums every row of a tile in the same order. The BLAS behind the interpreter's `dot` does not."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    whole_dot = InterpreterBuilder.create_dot

    def dot(builder, left, right, sums, *options):
        rows = TensorHandle(left.data[:, None], left.dtype)  # a stack of products with one row each
        out = whole_dot(builder, rows, right, TensorHandle(sums.data[:, None], sums.dtype), *options)
        return TensorHandle(np.squeeze(out.data, 1), out.dtype)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
