"""Tool calls: how a model writes them, how they are read, and the grammar that makes it call."""
