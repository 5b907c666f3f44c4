"""OpenAI's chat completions. Start at `dialect`."""
