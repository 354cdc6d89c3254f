"""What runs before the decoder: a vision tower, or a text or speech encoder."""
