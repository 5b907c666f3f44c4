"""The models that the operator configured, by every name that they answer to."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from openai_frontend.errors import ApiError, InvalidRequest, ModelNotFound, StartupError, Unavailable
from openai_frontend.models.loading import has_weights, load_model
from openai_frontend.models.served import ServedModel
from openai_frontend.settings import Settings
from openai_frontend.settings.model import ModelSettings

logger = logging.getLogger(__name__)

State = Literal["unloaded", "loading", "ready", "unloading"]
UNLOAD_GRACE = 600.0  # seconds that running requests get to finish before an unload ends them


@dataclass(eq=False)
class Slot:
    """A configured model, loaded or not."""

    settings: ModelSettings
    state: State = "unloaded"
    model: ServedModel | None = None
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(frozen=True)
class Name:
    """What one name in a request stands for."""

    id: str
    slot: Slot
    adapter: str | None = None

    def permitted_by(self, allowed: frozenset[str] | None) -> bool:
        """Allowing a model by any of its names allows them all, and its adapters."""
        return allowed is None or self.id in allowed or not allowed.isdisjoint(self.slot.settings.names)


def names_of(model: ModelSettings, separator: str | None) -> Iterator[tuple[str, str | None]]:
    """Each name that a model answers to, with the adapter that it selects."""
    for name in model.names:
        yield name, None
    for adapter in model.lora_modules:
        if not model.triton_lora_names:
            yield adapter, adapter
        if separator:
            yield f"{model.names[0]}{separator}{adapter}", adapter


def runs_in_child(settings: Settings, model: ModelSettings) -> bool:
    """Only a lone, fixed model shares the server's process: GPUs are chosen once for a process."""
    alone = len(settings.models) == 1 and settings.model_control_mode == "none"
    return has_weights(model) and (not alone or bool(model.devices))


class Registry:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.slots = [Slot(model) for model in settings.models]
        self._building: set[Future[ServedModel]] = set()
        self._closed = False
        self._names: dict[str, Name] = {}
        for slot in self.slots:
            for name, adapter in names_of(slot.settings, settings.lora_separator):
                if name in self._names:
                    raise StartupError(f"Two models or adapters are named {name!r}. Rename one.")
                self._names[name] = Name(name, slot, adapter)

    def load_initial(self) -> None:
        """Load what the server starts with. Blocks."""
        wanted = self._settings.load_model
        if unknown := [name for name in wanted if name != "*" and name not in self._names]:
            raise StartupError(
                f"--load-model: no model is named {unknown[0]!r}. Choose from {', '.join(self._names)}."
            )
        everything = self._settings.model_control_mode == "none" or "*" in wanted
        for slot in self.slots:
            if everything or any(self._names[name].slot is slot for name in wanted):
                slot.model, slot.state = self._build(slot), "ready"

    def models(self) -> list[ServedModel]:
        return [slot.model for slot in self.slots if slot.model]

    def names(self, allowed: frozenset[str] | None = None) -> list[Name]:
        """The names that can be used now."""
        return [n for n in self._names.values() if n.slot.state == "ready" and n.permitted_by(allowed)]

    def default_name(self, allowed: frozenset[str] | None = None) -> str:
        """For the routes where a request may leave the model out."""
        if names := self.names(allowed):
            return names[0].id
        raise ModelNotFound("No model is loaded.", "model")

    def find(self, name: str, allowed: frozenset[str] | None = None) -> tuple[ServedModel, str | None]:
        """The model and adapter of a name. A model that is not allowed looks like one that does not exist."""
        found = self._names.get(name)
        if found and found.permitted_by(allowed):
            if found.slot.model and found.slot.state == "ready":
                return found.slot.model, found.adapter
            if found.slot.state == "loading":
                raise Unavailable(
                    f"The model `{name}` is still loading.", "model", headers={"retry-after": "5"}
                )
            raise ModelNotFound(f"The model `{name}` is not loaded.", "model")
        known = ", ".join(f"`{known.id}`" for known in self.names(allowed)[:10]) or "none"
        raise ModelNotFound(f"The model `{name[:200]}` does not exist. Models served here: {known}.", "model")

    async def load(self, name: str, allowed: frozenset[str] | None = None) -> ServedModel:
        slot = self._controlled_slot(name, allowed)
        async with slot.changing:
            if slot.model:
                raise InvalidRequest(f"The model `{name}` is already loaded.", "model")
            slot.state = "loading"
            try:
                slot.model = await self._build_aside(slot)
            except StartupError as error:
                raise ApiError(
                    f"The model `{name}` could not be loaded: {error}", code="load_failed"
                ) from error
            finally:
                slot.state = "ready" if slot.model else "unloaded"
            logger.info("Loaded %s", name)
            return slot.model

    async def unload(self, name: str, allowed: frozenset[str] | None = None) -> None:
        """Take no more requests, let the running ones finish, then free the model."""
        slot = self._controlled_slot(name, allowed)
        async with slot.changing:
            if slot.model is None:
                raise InvalidRequest(f"The model `{name}` is not loaded.", "model")
            slot.state = "unloading"
            clock = asyncio.get_running_loop().time
            deadline = clock() + UNLOAD_GRACE
            try:
                while slot.model.users and clock() < deadline:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                # Out of sight first: to a health check, an engine that is closing looks dead.
                model, slot.model = slot.model, None
                await model.engine.close()
            finally:
                slot.model, slot.state = None, "unloaded"
            logger.info("Unloaded %s", name)

    async def close(self) -> None:
        self._closed = True
        for building in self._building:
            if not building.done():
                building.set_exception(Unavailable("The server is shutting down."))
        await asyncio.gather(*(model.engine.close() for model in self.models()))

    async def _build_aside(self, slot: Slot) -> ServedModel:
        """On a daemon thread, so that a slow load cannot hold up the exit. Its child ends with us."""
        if self._closed:
            raise Unavailable("The server is shutting down.")
        building: Future[ServedModel] = Future()

        def build() -> None:
            with suppress(InvalidStateError):  # `close` has answered already
                try:
                    building.set_result(self._build(slot))
                except Exception as error:
                    building.set_exception(error)

        self._building.add(building)
        threading.Thread(target=build, name="load", daemon=True).start()
        try:
            return await asyncio.wrap_future(building)
        finally:
            self._building.discard(building)

    def _build(self, slot: Slot) -> ServedModel:
        return load_model(slot.settings, in_child=runs_in_child(self._settings, slot.settings))

    def _controlled_slot(self, name: str, allowed: frozenset[str] | None) -> Slot:
        if self._settings.model_control_mode != "explicit":
            raise InvalidRequest(
                "Loading and unloading need a server started with --model-control-mode explicit."
            )
        found = self._names.get(name)
        if found is None or found.adapter or not found.permitted_by(allowed):
            raise ModelNotFound(f"No configured model is named `{name[:200]}`.", "model")
        return found.slot
