"""Conversations, and the chat templates that render them."""
