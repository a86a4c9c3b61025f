"""Finetuning on conversations, and holding one."""
