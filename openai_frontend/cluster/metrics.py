"""The metrics of many processes as one page, told apart by a `replica` label."""

from __future__ import annotations

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector


def labelled(page: bytes, replica: str) -> list[Metric]:
    families = list(text_string_to_metric_families(page.decode()))
    for family in families:
        for sample in family.samples:
            sample.labels["replica"] = replica
    return families


class Merged(Collector):
    def __init__(self, sources: Iterable[list[Metric]]) -> None:
        self._sources = sources

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for families in self._sources:
            for family in families:
                empty = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, empty).samples.extend(family.samples)
        return merged.values()

    def render(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)
