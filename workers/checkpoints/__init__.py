"""What a checkpoint's files say. The driver imports these too, so they hold no modeling code."""
