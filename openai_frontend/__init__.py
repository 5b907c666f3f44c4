"""An OpenAI-compatible server for TensorRT-LLM. Its public surface is the command line and the routes."""

__all__: list[str] = []


def version() -> str:
    from importlib import metadata

    try:
        return metadata.version("openai-frontend")
    except metadata.PackageNotFoundError:  # run from a checkout that was never installed
        return "0+unknown"
