"""The ORCA header, by which a load balancer learns how full a model's KV cache is."""

from __future__ import annotations

from engine.protocol import Report

FORMAT_HEADER = "endpoint-load-metrics-format"
LOAD_HEADER = "endpoint-load-metrics"


def kv_utilization(report: Report) -> float:
    """From 0 to 1; 0 if the engine does not know its capacity."""
    return min(1.0, report.kv_used_tokens / report.kv_capacity_tokens) if report.kv_capacity_tokens else 0.0


def load_header(report: Report, form: str) -> str | None:
    """None, as in Triton, for an unknown form or an engine that does not report its cache."""
    used, capacity, form = kv_utilization(report), report.kv_capacity_tokens, form.lower()
    if capacity and form == "json":
        return f'JSON {{"named_metrics":{{"kv_cache_utilization":{used:f},"max_token_capacity":{capacity}}}}}'
    if capacity and form == "text":
        return (
            f"TEXT named_metrics.kv_cache_utilization={used:f}, named_metrics.max_token_capacity={capacity}"
        )
    return None
