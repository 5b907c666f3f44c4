"""OpenAI's text completions. Start at `dialect`."""
