"""Where Triton's kernels run in tests: on a GPU, or else in its interpreter (see tests/conftest.py)."""

import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter cannot compute in bfloat16


def sum_rows_alike(monkeypatch):
    """A card sums every row of a tile in the same order. The BLAS behind the interpreter's `dot` does not."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    whole_dot = InterpreterBuilder.create_dot

    def dot(builder, left, right, sums, *options):
        stacked_left, stacked_sums = (TensorHandle(rows.data[:, None], rows.dtype) for rows in (left, sums))
        out = whole_dot(builder, stacked_left, right, stacked_sums, *options)  # a product for each row
        return TensorHandle(out.data[:, 0], out.dtype)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
