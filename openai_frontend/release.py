"""Which release of openai-frontend this is."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("openai-frontend")
    except metadata.PackageNotFoundError:  # The code runs from a checkout that was never installed.
        return "0+unknown"
