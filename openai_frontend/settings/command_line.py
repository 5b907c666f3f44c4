"""The flags of `serve`, `verify` and `inspect`, made from the settings' definitions.

Build the command's parser from `Parser`: its mistakes are one-line `StartupError`s that repeat no API key.
"""

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from types import MappingProxyType
from typing import Any, NoReturn, get_args

from openai_frontend.errors import StartupError
from openai_frontend.settings import other_servers
from openai_frontend.settings.assemble import assemble, build_model, take_model_from_list
from openai_frontend.settings.catalog import (
    ENVIRONMENT_PREFIX,
    Definition,
    all_definitions,
    definitions,
    groups,
    key_name,
)
from openai_frontend.settings.config_file import read_top_level
from openai_frontend.settings.entry import Entry, entry_from_data, suggestion
from openai_frontend.settings.environment import read_environment, warn_of_misspelt_variables
from openai_frontend.settings.model import ModelSettings
from openai_frontend.settings.server import Settings

_NO_VARIABLES: Mapping[str, str] = MappingProxyType({})
_FLAG_IN_HELP = re.compile(r"^  (--[\w-]+)", re.MULTILINE)


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        # The flags that are in no argument group, which include all those that --help hides.
        self._ungrouped_flags: set[str] = set()
        options.setdefault("allow_abbrev", False)
        super().__init__(*args, **options)

    def add_argument(self, *args: Any, **options: Any) -> argparse.Action:
        action = super().add_argument(*args, **options)
        self._ungrouped_flags.update(action.option_strings)
        return action

    def error(self, message: str) -> NoReturn:
        sentence = message[:1].upper() + message[1:]
        raise StartupError(f"{sentence}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses leftover words, which argparse would print, even though one may be an API key."""
        parsed, leftovers = super().parse_known_args(args, namespace)
        for word in leftovers:
            if word.startswith("--"):
                flag = word.partition("=")[0]
                raise StartupError(f"{flag} is not an option. {self._advice(flag)}")
        if leftovers:
            self.error("there are more arguments than expected: options start with --, and MODEL comes once")
        return parsed, leftovers

    def _advice(self, unknown_flag: str) -> str:
        advice = other_servers.advice(key_name(unknown_flag.removeprefix("--")))
        if advice:
            return advice
        flags = self._ungrouped_flags.union(_FLAG_IN_HELP.findall(self.format_help()))
        dashed_flags = [flag for flag in flags if "_" not in flag]
        hint = suggestion(unknown_flag.replace("_", "-"), dashed_flags, cutoff=0.75)
        return hint.strip() or f"See `{self.prog} --help`."


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    _add_arguments(parser, groups())
    _add_hidden(parser, _both_spellings(other_servers.LOG_FLAGS), "log_level", action=_StoreEntry)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    with_flags = [setting for setting in definitions(ModelSettings).values() if setting.has_flag]
    _add_arguments(parser, {"Model": with_flags})


def read_settings(args: argparse.Namespace, environ: Mapping[str, str]) -> Settings:
    warn_of_misspelt_variables(environ)
    given = read_environment(all_definitions().values(), environ) | _read_flags(args)
    return assemble(given, environ, getattr(args, "list_with_model", None))


def read_model_settings(args: argparse.Namespace, environ: Mapping[str, str]) -> ModelSettings:
    given = read_environment(definitions(ModelSettings).values(), environ) | _read_flags(args)
    return build_model(take_model_from_list(given, getattr(args, "list_with_model", None)))


def parse_settings(argv: Sequence[str], environ: Mapping[str, str] = _NO_VARIABLES) -> Settings:
    """The settings for `openai-frontend serve ARGV`."""
    parser = Parser(prog="openai-frontend serve")
    add_serve_arguments(parser)
    args = parser.parse_args([str(word) for word in argv])
    return read_settings(args, environ)


def settings_from_mapping(mapping: Mapping[str, Any], environ: Mapping[str, str] = _NO_VARIABLES) -> Settings:
    """The settings for the content of a config file. `environ` serves only `key_env`."""
    document = entry_from_data(mapping, "config")
    return assemble(read_top_level(document), environ)


class _StoreEntry(argparse.Action):
    """Stores a flag's words as an entry in `namespace.given_settings`. `assemble` converts them later."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        given: dict[str, Entry] = vars(namespace).setdefault("given_settings", {})
        place = Entry(None, option_string or "")
        if self.nargs == 0:  # a switch
            given[self.dest] = place.holding(self.const)
        elif self.nargs is None:  # one value
            entry = other_servers.in_our_words(self.dest, place.holding(values))
            if entry is not None:
                given[self.dest] = entry
        else:  # a list, which grows each time that its flag is repeated
            items = given[self.dest].plain() if self.dest in given else []
            if self.nargs == "+":
                items.extend(values)
                self._note_possible_model(namespace, values)
            else:
                items.append(values)  # the fields of one record
            given[self.dest] = place.holding(items)

    def _note_possible_model(self, namespace: argparse.Namespace, words: list[str]) -> None:
        """A list takes every word up to the next flag, so in `--api-key KEY MODEL` it takes MODEL too."""
        if len(words) > 1 and "=" not in words[-1]:
            namespace.list_with_model = self.dest
        elif getattr(namespace, "list_with_model", None) == self.dest:
            del namespace.list_with_model


def _add_arguments(parser: argparse.ArgumentParser, titled: Mapping[str, list[Definition]]) -> None:
    parser.allow_abbrev = False
    parser.usage = parser.usage or "%(prog)s [MODEL] [options]"
    parser.epilog = parser.epilog or (
        f"An option --some-name is also the environment variable {ENVIRONMENT_PREFIX}SOME_NAME "
        "and the key some_name in a config file."
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face id or a folder")
    _add_hidden(parser, {"--model"}, "model", action=_StoreEntry)
    for title, members in titled.items():
        group = parser.add_argument_group(title)
        for setting in members:
            shape = _shape(setting)
            group.add_argument(setting.flag, default=argparse.SUPPRESS, help=_help(setting), **shape)

            flags = [setting.flag] + [f"--{alias}" for alias in setting.aliases]
            _add_hidden(parser, _both_spellings(flags) - {setting.flag}, setting.name, **shape)
            if setting.is_switch:
                negated = _both_spellings([setting.flag.replace("--", "--no-")])
                _add_hidden(parser, negated, setting.name, action=_StoreEntry, nargs=0, const=False)


def _help(setting: Definition) -> str:
    text = setting.help
    if setting.shown_default:
        text += f" (default: {setting.shown_default})"
    return text.replace("%", "%%")


def _shape(setting: Definition) -> dict[str, Any]:
    """The keywords that tell argparse how many words a setting's flag takes."""
    if setting.is_switch:
        return {"action": _StoreEntry, "nargs": 0, "const": True}
    if not setting.is_collection:
        return {"action": _StoreEntry, "metavar": setting.placeholder}
    if is_dataclass(get_args(setting.hint)[0]):
        fields = tuple(setting.placeholder.split())
        return {"action": _StoreEntry, "nargs": len(fields), "metavar": fields}
    return {"action": _StoreEntry, "nargs": "+", "metavar": setting.placeholder}


def _both_spellings(flags: Sequence[str]) -> set[str]:
    """Each flag as --some-name and as --some_name."""
    with_underscores = {"--" + key_name(flag.removeprefix("--")) for flag in flags}
    return with_underscores.union(flags)


def _add_hidden(parser: argparse.ArgumentParser, flags: set[str], name: str, **shape: Any) -> None:
    """Adds flags for the setting `name` that work, but stay out of --help."""
    if flags:
        hidden = argparse.SUPPRESS
        parser.add_argument(*sorted(flags), dest=name, default=hidden, help=hidden, **shape)


def _read_flags(args: argparse.Namespace) -> dict[str, Entry]:
    given = dict(getattr(args, "given_settings", {}))
    if getattr(args, "model", None) is not None:
        if "model" in given:
            raise given["model"].mistake("is given beside MODEL. Name one model, or use --config.")
        given["model"] = Entry(None, "MODEL").holding(args.model)
    return given
