"""Where Triton's kernels run in tests: on a GPU, or else on CPU tensors in the simulated GPU's interpreter."""

import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
HALF = torch.bfloat16
