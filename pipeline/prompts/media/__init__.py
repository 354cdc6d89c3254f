"""Images and recordings in prompts."""
