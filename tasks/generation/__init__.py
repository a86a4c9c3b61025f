"""Generating text: the search for likely tokens, and prompts."""
