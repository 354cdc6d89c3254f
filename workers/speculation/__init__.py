"""Speculative decoding: drafts a sequence's next tokens, so that the model can verify several in one step.

A draft token is accepted exactly when the model picks it too, so drafts change the speed and never the output.
"""
