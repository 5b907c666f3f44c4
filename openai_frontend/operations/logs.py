"""The server's log."""

import logging


def configure_logging(level: str, log_format: str) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    for package in ("openai_frontend", "engine"):
        logging.getLogger(package).setLevel(level.upper())
