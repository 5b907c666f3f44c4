"""The flags and environment variables of `serve` and `verify`, made from the settings' definitions.

Build the command's parser from `Parser`: its mistakes are one-line `StartupError`s that repeat no key.
"""

import argparse
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from types import MappingProxyType
from typing import Any, Literal, NoReturn, get_args, get_origin

from openai_frontend.errors import StartupError
from openai_frontend.settings import Settings, other_servers
from openai_frontend.settings.assemble import assemble, build_model, with_spare_as_model
from openai_frontend.settings.catalog import (
    ENVIRONMENT_PREFIX,
    Definition,
    all_definitions,
    definitions,
    groups,
)
from openai_frontend.settings.config_file import read_top_level
from openai_frontend.settings.entry import Entry, entry_from_data, suggestion
from openai_frontend.settings.model import ModelSettings
from openai_frontend.settings.values import key_name, without_none

logger = logging.getLogger(__name__)

_NO_VARIABLES: Mapping[str, str] = MappingProxyType({})
_KUBERNETES_SERVICE = re.compile(r"(tcp|udp|sctp)://.*")


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **options})

    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses leftovers here, where the subcommand's flags are known; argparse would print them all."""
        parsed, leftovers = super().parse_known_args(args, namespace)
        for flag in (word.partition("=")[0] for word in leftovers if word.startswith("--")):
            known = [name for name in self._option_string_actions if "_" not in name]
            hint = other_servers.advice(key_name(flag[2:])) or suggestion(flag.replace("_", "-"), known, 0.75)
            raise StartupError(f"{flag} is not an option. {hint.strip() or f'See `{self.prog} --help`.'}")
        if leftovers:
            self.error("there are more arguments than expected: options start with --, and MODEL comes once")
        return parsed, leftovers


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    _add_arguments(parser, groups())
    for flag in other_servers.LOG_FLAGS:
        _add_hidden(parser, [flag], "log_level", action=_Record)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    _add_arguments(parser, {"Model": [item for item in definitions(ModelSettings).values() if item.option]})


def read_settings(args: argparse.Namespace, environ: Mapping[str, str]) -> Settings:
    _warn_of_near_misses(environ)
    given = _from_environment(all_definitions().values(), environ) | _from_flags(args)
    return assemble(given, environ, getattr(args, "spare_setting", None))


def read_model_settings(args: argparse.Namespace, environ: Mapping[str, str]) -> ModelSettings:
    given = _from_environment(definitions(ModelSettings).values(), environ) | _from_flags(args)
    return build_model(with_spare_as_model(given, getattr(args, "spare_setting", None)))


def parse_settings(argv: Sequence[str], environ: Mapping[str, str] = _NO_VARIABLES) -> Settings:
    """The settings for `openai-frontend serve ARGV`."""
    parser = Parser(prog="openai-frontend serve")
    add_serve_arguments(parser)
    return read_settings(parser.parse_args([str(word) for word in argv]), environ)


def settings_from_mapping(mapping: Mapping[str, Any], environ: Mapping[str, str] = _NO_VARIABLES) -> Settings:
    """The settings for the content of a config file. `environ` serves only `key_env`."""
    return assemble(read_top_level(entry_from_data(mapping, "config")), environ)


def describe(setting: Definition) -> tuple[str, str, str]:
    """A flag's placeholder, help and default, as `--help` and the reference show them."""
    if setting.option is None:
        return "", "", ""
    hint, default = without_none(setting.hint), setting.default
    placeholder = "" if hint is bool else setting.option.metavar or "VALUE"
    if get_origin(hint) is Literal:
        placeholder = "|".join(map(str, get_args(hint)))
    if default is None or default is False or default in ("", (), {}):
        shown = ""
    elif placeholder == "BYTES" and default:
        power = max(power for power in range(4) if default % 1024**power == 0)
        shown = f"{default // 1024**power}{('', 'KiB', 'MiB', 'GiB')[power]}"
    elif isinstance(default, tuple):
        shown = ",".join(map(str, default))
    else:
        shown = f"{default:g}" if isinstance(default, float) else "on" if default is True else str(default)
    return placeholder, setting.option.help, shown


class _Record(argparse.Action):
    """Keeps a flag's words as an entry in `given_settings`; types come later, with the other layers."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        given: dict[str, Entry] = vars(namespace).setdefault("given_settings", {})
        written = Entry(None, option_string or "").holding(self.const if self.nargs == 0 else values)
        entry = other_servers.in_our_words(self.dest, written)
        if entry is None:
            return
        if self.nargs:
            earlier = given[self.dest].plain() if self.dest in given else []
            entry = entry.holding(earlier + (values if self.nargs == "+" else [values]))
            # argparse lets a list take every word up to the next flag, MODEL included.
            if self.nargs == "+" and len(values) > 1 and "=" not in values[-1]:
                namespace.spare_setting = self.dest
            elif getattr(namespace, "spare_setting", None) == self.dest:
                del namespace.spare_setting
        given[self.dest] = entry


def _add_arguments(parser: argparse.ArgumentParser, titled: Mapping[str, list[Definition]]) -> None:
    parser.allow_abbrev = False
    parser.usage = parser.usage or "%(prog)s [MODEL] [options]"
    parser.epilog = parser.epilog or (
        f"An option --some-name is also the environment variable {ENVIRONMENT_PREFIX}SOME_NAME "
        "and the key some_name in a config file."
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face id or a folder")
    _add_hidden(parser, ["--model"], "model", action=_Record)
    for title, members in titled.items():
        group = parser.add_argument_group(title)
        for setting in members:
            placeholder, text, default = describe(setting)
            shape = _shape(setting, placeholder)
            text = text.replace("%", "%%") + (f" (default: {default})" if default else "")
            group.add_argument(setting.flag, default=argparse.SUPPRESS, help=text, **shape)
            flags = [f"--{alias}" for alias in setting.aliases]
            _add_hidden(parser, [setting.flag, *flags], setting.name, **shape)
            if not placeholder:
                _add_hidden(parser, [f"--no-{setting.flag[2:]}"], setting.name, **shape | {"const": False})


def _shape(setting: Definition, placeholder: str) -> dict[str, Any]:
    if not placeholder:
        return {"action": _Record, "nargs": 0, "const": True}
    if not setting.is_collection:
        return {"action": _Record, "metavar": placeholder}
    if is_dataclass(get_args(setting.hint)[0]):
        return {"action": _Record, "nargs": len(placeholder.split()), "metavar": tuple(placeholder.split())}
    return {"action": _Record, "nargs": "+", "metavar": placeholder}


def _add_hidden(parser: argparse.ArgumentParser, flags: list[str], name: str, **shape: Any) -> None:
    """Spellings that work, with - or _, but stay out of --help."""
    spellings = {spelling for flag in flags for spelling in (flag, "--" + key_name(flag[2:]))}
    if new := sorted(spellings - parser._option_string_actions.keys()):
        parser.add_argument(*new, dest=name, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **shape)


def _from_flags(args: argparse.Namespace) -> dict[str, Entry]:
    given = dict(getattr(args, "given_settings", {}))
    if getattr(args, "model", None) is not None:
        if "model" in given:
            raise given["model"].mistake("is given beside MODEL. Name one model, or use --config.")
        given["model"] = Entry(None, "MODEL").holding(args.model)
    return given


def _from_environment(known: Iterable[Definition], environ: Mapping[str, str]) -> dict[str, Entry]:
    found = {}
    for setting in known:
        text = environ.get(setting.variable)
        if text is None or not (setting.option or setting.name == "model"):
            continue
        # Kubernetes sets <SERVICE>_PORT=tcp://... in every pod of a Service's namespace.
        if setting.name.endswith("port") and _KUBERNETES_SERVICE.fullmatch(text):
            continue
        if text.strip() or setting.is_secret:
            several_keys = setting.name == "api_key" and not text.lstrip().startswith("[")
            found[setting.name] = Entry(None, setting.variable).holding(
                text.split(",") if several_keys else text
            )
    return found


def _warn_of_near_misses(environ: Mapping[str, str]) -> None:
    """Only a warning: Kubernetes and `key_env` put other names under our prefix."""
    known = [name.upper() for name, setting in all_definitions().items() if setting.option or name == "model"]
    for variable in environ:
        name = variable.removeprefix(ENVIRONMENT_PREFIX)
        if name != variable and name not in known and (hint := suggestion(name, known, cutoff=0.88)):
            logger.warning(
                "%s is not a setting.%s", variable, hint.replace("mean ", f"mean {ENVIRONMENT_PREFIX}")
            )
