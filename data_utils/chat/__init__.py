"""Conversations: reading them, rendering them with a chat template, and finding the tokens to train on."""
