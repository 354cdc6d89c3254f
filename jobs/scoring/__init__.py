"""From stored answers to scores. Nothing here needs a model, so an output can be scored again."""
