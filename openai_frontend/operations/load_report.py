"""The ORCA header, by which a load balancer learns how full a model's KV cache is."""

from __future__ import annotations

from engine.protocol import Report

FORMAT_HEADER = "endpoint-load-metrics-format"
LOAD_HEADER = "endpoint-load-metrics"


def kv_utilization(report: Report) -> float:
    """The part of the KV cache in use, from 0 to 1. It is 0 if the engine does not know its capacity."""
    if not report.kv_capacity_tokens:
        return 0.0
    return min(1.0, report.kv_used_tokens / report.kv_capacity_tokens)


def load_header(report: Report, form: str) -> str | None:
    """The header's value. As in Triton, there is none for an unknown form or an unknown capacity."""
    capacity = report.kv_capacity_tokens
    if not capacity:
        return None
    used = kv_utilization(report)
    form = form.lower()
    if form == "json":
        return f'JSON {{"named_metrics":{{"kv_cache_utilization":{used:f},"max_token_capacity":{capacity}}}}}'
    if form == "text":
        return (
            f"TEXT named_metrics.kv_cache_utilization={used:f}, named_metrics.max_token_capacity={capacity}"
        )
    return None
