"""Stock transformers models, run over a flat batch and proven at load."""
