"""An OpenAI-compatible server for TensorRT-LLM. Its public surface is the command line and the routes."""

__all__: list[str] = []
