"""From logits to tokens: a pure function of the logits, the row's tokens and keyed noise."""
