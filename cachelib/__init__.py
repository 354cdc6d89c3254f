"""shardgen's paged key/value cache. Internal: import `shardgen` instead."""

SHARDGEN_LAYER = True
