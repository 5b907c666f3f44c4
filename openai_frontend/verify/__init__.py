"""`openai-frontend verify`: does an engine compute its model, and honour the features that it claims?

`command` runs the steps. `answers` asks the engine the prompts, `reference` or `files` supplies the
expected answers, and `compare` judges them. `features` runs `engine.checks`, `environment` finds the
versions, and `report` prints it all. This module is imported for every command, so it loads nothing heavy.
"""

import argparse

from openai_frontend.settings.command_line import add_model_arguments

__all__ = ["add_arguments", "run"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Verification (flags only)")
    group.add_argument(
        "--only",
        choices=("answers", "features"),
        help="only compare the answers, or only check the features, which needs no reference",
    )
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--reference", metavar="MODEL", help="the model that transformers runs in float32 (default: MODEL)"
    )
    source.add_argument("--expect", metavar="FILE", help="check these known answers, and load no reference")
    source.add_argument(
        "--write-expect", metavar="FILE", help="record this engine's answers for --expect, and check nothing"
    )
    group.add_argument("--prompts", metavar="FILE", help="prompts as lines of text, or as .jsonl or .json")
    group.add_argument("--max-tokens", metavar="N", type=int, help="tokens for each prompt (default: 32)")
    group.add_argument(
        "--tolerance",
        metavar="X",
        type=float,
        help="the largest logprob difference to allow (default: by dtype)",
    )
    group.add_argument("--json", action="store_true", help="print JSON in place of the table")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """The exit status: 0 if the engine passed, else 1. `StartupError` says why it could not be tried."""
    from openai_frontend.verify.command import verify

    return verify(args)
