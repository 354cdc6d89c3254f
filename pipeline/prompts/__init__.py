"""From a row to the token ids of its prompt."""
