"""Token ids in, token ids out. Knows nothing of HTTP or OpenAI; start at `engine.protocol`."""

__all__: list[str] = []
