"""Reads the OPENAI_FRONTEND_* environment variables into entries."""

import logging
import re
from collections.abc import Iterable, Mapping

from openai_frontend.settings.catalog import ENVIRONMENT_PREFIX, Definition, all_definitions
from openai_frontend.settings.entry import Entry, closest

logger = logging.getLogger(__name__)

# Kubernetes sets <SERVICE>_PORT=tcp://... in every pod of a Service's namespace.
_KUBERNETES_SERVICE = re.compile(r"(tcp|udp|sctp)://.*")


def read_environment(known: Iterable[Definition], environ: Mapping[str, str]) -> dict[str, Entry]:
    """The entries of those `known` settings whose variables are set, by setting name."""
    found = {}
    for setting in known:
        text = environ.get(setting.variable)
        if text is None or not setting.has_variable:
            continue
        if setting.name.endswith("port") and _KUBERNETES_SERVICE.fullmatch(text):
            continue
        # An empty variable counts as unset. An empty secret is kept, so that it is refused later.
        if not text.strip() and not setting.is_secret:
            continue

        place = Entry(None, setting.variable)
        is_json_list = text.lstrip().startswith("[")
        if setting.name == "api_key" and not is_json_list:
            found[setting.name] = place.holding(text.split(","))
        else:
            found[setting.name] = place.holding(text)
    return found


def warn_of_misspelt_variables(environ: Mapping[str, str]) -> None:
    """This is no error, because Kubernetes and `key_env` put other names under our prefix."""
    known = [name.upper() for name, setting in all_definitions().items() if setting.has_variable]
    for variable in environ:
        if not variable.startswith(ENVIRONMENT_PREFIX):
            continue
        name = variable.removeprefix(ENVIRONMENT_PREFIX)
        meant = closest(name, known, cutoff=0.88)
        if meant and meant != name:
            logger.warning("%s is not a setting. Did you mean %s?", variable, ENVIRONMENT_PREFIX + meant)
