"""The stand-in engine, whose load meets a fatal CUDA error with the kernels that its node's FATAL_WITH names."""

import os
from dataclasses import replace

from tests.support.stand_in import StandIn
from workers.protocol.engine import FatalCudaError


class FatalCuda(StandIn):
    def ready(self):
        kernels = self._settings.kernels
        if kernels in os.environ["FATAL_WITH"].split():
            raise FatalCudaError("CUDA error: an illegal memory access was encountered")
        return replace(super().ready(), kernels=kernels, batch_invariant=kernels != "torch")
