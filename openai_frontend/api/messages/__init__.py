"""Anthropic's Messages API. Start at `dialect`."""
