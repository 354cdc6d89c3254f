"""Resume and top-up, as one mechanism: answers are stored by key, and parts join them to the input."""
