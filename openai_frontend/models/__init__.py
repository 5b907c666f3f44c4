"""Served models: their files, tokenizers, chat templates and engines."""
