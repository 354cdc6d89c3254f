"""shardgen's engine and the Ray actor around it. Internal: import `shardgen` instead."""

SHARDGEN_LAYER = True
