"""Answers that must follow a JSON schema or a regular expression."""
