"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from infopt.runtime.engine import EngineStats
from infopt.serve.api.request_group import Usage

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_LOADS = {
    "running": "Sequences that have a slot.",
    "waiting": "Sequences that wait for a slot.",
    "cache_bytes": "Of the key-value cache, kept prefixes included.",
    "cache_limit_bytes": "The most that the key-value cache holds.",
}
_TOKENS = {
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Prompt tokens that were in the cache already.",
    "completion_tokens": "Tokens generated.",
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "infopt_requests", "Requests to a model, by status. 499 is a disconnect.", ["status"], registry=registry
        )
        self.first_token = Histogram(
            "infopt_time_to_first_token_seconds", "From a request's arrival.", buckets=_SECONDS, registry=registry
        )
        self.duration = Histogram(
            "infopt_request_seconds", "From arrival to the last token.", buckets=_SECONDS, registry=registry
        )
        self._tokens = {name: Counter(f"infopt_{name}", text, registry=registry) for name, text in _TOKENS.items()}
        self._loads = {name: Gauge(f"infopt_{name}", text, registry=registry) for name, text in _LOADS.items()}
        self._replicas = Gauge("infopt_replicas", "Copies of the model that answer.", registry=registry)

    def count(self, before: Usage, after: Usage) -> None:
        for name, counter in self._tokens.items():
            counter.inc(getattr(after, name) - getattr(before, name))

    def render(self, loads: list[EngineStats]) -> bytes:
        self._replicas.set(len(loads))
        for name, gauge in self._loads.items():
            gauge.set(sum(getattr(load, name) for load in loads))
        return generate_latest(self._registry)
