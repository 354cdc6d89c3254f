"""shardgen's paged KV cache. Internal: import `shardgen` instead."""

SHARDGEN_LAYER = True
