"""Prometheus metrics. Requests add to plain numbers on the event loop, and a scrape reads them there.

Every label value is a configured model's name or a constant of this program, so series are bounded.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from openai_frontend.models.registry import Registry
from openai_frontend.models.served import ServedModel
from openai_frontend.operations.exchange import Exchange
from openai_frontend.operations.load_report import kv_utilization

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
PREFIX = "openai_frontend_"
MODEL = "model_name"  # as TensorRT-LLM and vLLM call it
NO_MODEL = ""  # for a request that failed before it found a model, or that uses none

WAITS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0)
GAPS = (0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 10.0)

# Each table gives a metric's name, which is also its attribute in `Tally`, and its help.
HISTOGRAMS = {
    "request_duration_seconds": "From a request's arrival to its end, for those that succeeded.",
    "queue_time_seconds": "The wait for a place in the engine.",
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "time_between_tokens_seconds": "For each token after the first; tokens that came together share a wait.",
}
COUNTERS = {
    "prompt_tokens": "Prompt tokens given to the engine.",
    "cached_prompt_tokens": "Prompt tokens that the engine found in its prefix cache.",
    "completion_tokens": "Tokens that the engine generated.",
    "response_cache_hits": "Requests answered from the response cache.",
    "response_cache_misses": "Requests that the response cache could not answer.",
}
LABELLED_COUNTERS = {
    "requests": ("status", "Requests that ended, by HTTP status; 499 if the client left first."),
    "errors": ("code", "Errors sent to clients, also inside streams."),
    "finished_choices": ("reason", "Choices that finished."),
}
GAUGES = {
    "trtllm_num_requests_waiting": "Requests that wait, in the server's queue or in the engine's.",
    "trtllm_num_requests_running": "Sequences that the engine is running.",
    "trtllm_kv_cache_utilization": "The part of the KV cache that is in use, from 0 to 1.",
    f"{PREFIX}kv_cache_capacity_tokens": "The size of the KV cache; 0 if the engine does not say.",
    f"{PREFIX}engine_up": "1 while the engine is alive.",
}


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, seconds: float, parts: int = 1) -> None:
        """Count `parts` waits that took `seconds` in all. This runs for every streamed event."""
        self.counts[bisect_left(self.bounds, seconds / parts)] += parts
        self.total += seconds

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, self.bounds), "+Inf"], accumulate(self.counts), strict=True))


class Tally:
    """One model's counts. They outlive an unload, so that no counter ever falls."""

    def __init__(self) -> None:
        self.request_duration_seconds = Histogram(WAITS)
        self.queue_time_seconds = Histogram(WAITS)
        self.time_to_first_token_seconds = Histogram(WAITS)
        self.time_between_tokens_seconds = Histogram(GAPS)
        self.prompt_tokens = self.cached_prompt_tokens = self.completion_tokens = 0
        self.response_cache_hits = self.response_cache_misses = 0
        self.requests: Counter[int] = Counter({200: 0})
        self.errors: Counter[str] = Counter()
        self.finished_choices: Counter[str] = Counter(stop=0, length=0)

    def add(self, exchange: Exchange, ended_at: float) -> None:
        self.requests[exchange.outcome] += 1
        if code := exchange.error_code:
            self.errors[code] += 1
        elif not exchange.cancelled:
            self.request_duration_seconds.observe(ended_at - exchange.started_at)
        if exchange.queued_at is not None:  # Waits that ended in a refusal are the longest, so they count.
            self.queue_time_seconds.observe((exchange.admitted_at or ended_at) - exchange.queued_at)
        if exchange.first_token_at is not None:
            self.time_to_first_token_seconds.observe(exchange.first_token_at - exchange.started_at)
        for reason in exchange.finish_reasons:
            self.finished_choices[reason] += 1
        if exchange.cache_hit:
            self.response_cache_hits += 1
            return
        self.response_cache_misses += exchange.cache_hit is False
        self.prompt_tokens += exchange.prompt_tokens
        self.cached_prompt_tokens += exchange.cached_tokens
        self.completion_tokens += exchange.completion_tokens


class Metrics(Collector):
    def __init__(self, models: Registry) -> None:
        self._models = models
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def gap_observer(self, model: ServedModel) -> Callable[[float, int], None]:
        return self._tallies[model.name].time_between_tokens_seconds.observe

    def record(self, exchange: Exchange, ended_at: float) -> None:
        self._tallies[exchange.model.name if exchange.model else NO_MODEL].add(exchange, ended_at)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        loaded = self._models.models()
        for model in loaded:  # A series that starts at zero lets `rate` see the first request.
            self._tallies.setdefault(model.name, Tally())
        yield from _gauges(loaded)
        of_models = {name: tally for name, tally in self._tallies.items() if name != NO_MODEL}
        for name, text in HISTOGRAMS.items():
            histograms = HistogramMetricFamily(PREFIX + name, text, labels=[MODEL])
            for model_name, tally in of_models.items():
                histogram: Histogram = getattr(tally, name)
                histograms.add_metric([model_name], histogram.buckets(), histogram.total)
            yield histograms
        for name, text in COUNTERS.items():
            counters = CounterMetricFamily(PREFIX + name, text, labels=[MODEL])
            for model_name, tally in of_models.items():
                counters.add_metric([model_name], getattr(tally, name))
            yield counters
        for name, (label, text) in LABELLED_COUNTERS.items():
            counters = CounterMetricFamily(PREFIX + name, text, labels=[MODEL, label])
            for model_name, tally in self._tallies.items():
                for value, count in getattr(tally, name).items():
                    counters.add_metric([model_name, str(value)], count)
            yield counters


def _gauges(models: list[ServedModel]) -> list[GaugeMetricFamily]:
    families = [GaugeMetricFamily(name, text, labels=[MODEL, "engine_type"]) for name, text in GAUGES.items()]
    for model in models:
        report = model.report()
        waiting = report.waiting + model.admission.queued
        values = (waiting, report.running, kv_utilization(report), report.kv_capacity_tokens, report.alive)
        for family, value in zip(families, values, strict=True):
            family.add_metric([model.name, model.engine_kind], float(value))
    return families
