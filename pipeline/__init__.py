"""shardgen's driver: job spec, sources, prompts, dispatch and output. Internal: import `shardgen` instead."""

SHARDGEN_LAYER = True
