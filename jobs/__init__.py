"""shardgen's tasks and command line. Internal: import `shardgen` instead."""

SHARDGEN_LAYER = True
