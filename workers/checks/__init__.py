"""The checks at load and in `shardgen doctor`, which compare each fast path with its reference."""
