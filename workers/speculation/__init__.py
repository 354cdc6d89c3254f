"""Guesses a sequence's next tokens, so that the model can check several in one step.

A guess is kept exactly when it is the token the model picks, so drafts change speed, never output.
"""
