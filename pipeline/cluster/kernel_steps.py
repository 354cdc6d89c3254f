"""The kernels that each node's actors load: the job's, or one step down for each fatal CUDA error at load there."""

import logging
from dataclasses import replace
from typing import get_args

from pipeline.cluster.actor import Actor, ActorError
from workers.protocol.engine import KernelsName

log = logging.getLogger("shardgen")

STEPS: tuple[KernelsName, ...] = get_args(KernelsName)


class KernelSteps:
    def __init__(self, asked: KernelsName) -> None:
        self._asked = asked
        self._reasons: dict[str, dict[KernelsName, str]] = {}  # by node, and by the step that each led to

    def on(self, node_id: str) -> KernelsName:
        return max([self._asked, *self._reasons.get(node_id, ())], key=STEPS.index)

    def step_down(self, actor: Actor, error: ActorError) -> ActorError | None:
        """Returns the node's failure if no step is left."""
        if actor.kernels == STEPS[-1]:
            return ActorError(
                f"even with engine.kernels={actor.kernels}, loading met a fatal CUDA error ({error}). The GPU or its "
                "driver may be at fault: run `shardgen doctor` on that node, or use another",
                would_recur=True,
            )
        lower, reasons = STEPS[STEPS.index(actor.kernels) + 1], self._reasons.setdefault(actor.node_id, {})
        if lower not in reasons:  # a node's actors load side by side, and fail alike
            reasons[lower] = (
                f"actors on {actor.location['node']} start again with engine.kernels={lower}, because loading with "
                f"{actor.kernels} met a fatal CUDA error ({error})"
            )
            log.warning("%s", reasons[lower])
        return None

    def explain(self, served: list[Actor]) -> None:
        """For the summary, once the last of these is ready."""
        actor = served[-1]
        reasons = self._reasons.get(actor.node_id, {})
        taken = [reason for step, reason in reasons.items() if STEPS.index(step) <= STEPS.index(actor.kernels)]
        actor.engine = replace(actor.engine, warnings=(*taken, *actor.engine.warnings))
        # With unlike kernels, a row's answer depends on which actor gets it.
        if not all(other.engine.batch_invariant and other.kernels == actor.kernels for other in served):
            for other in served:
                other.engine = replace(other.engine, batch_invariant=False)
