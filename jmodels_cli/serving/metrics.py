"""/metrics, in Prometheus' format. Labels hold only our own routes and the offered names, and never
anything that a client wrote."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jmodels_cli.serving.catalog import Catalog
from jmodels_cli.serving.job import Job
from jmodels_cli.system.resources import free_memory

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 600


class Metrics:
    def __init__(self, catalog: Catalog) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Memory(catalog))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"jmodels_{name}", text, ["model", *labels], registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"jmodels_{name}", text, ["model", *labels], registry=registry)

        self._requests = counter("requests", "Requests that have ended.", "route", "status")
        self._durations = Histogram(
            "jmodels_request_seconds",
            "The time from a request's arrival to its end.",
            ["model"],
            registry=registry,
            buckets=SECONDS,
        )
        self._waiting = gauge("requests_waiting", "Requests that wait for a model or a thread.")
        self._running = gauge("requests_running", "Requests that are being computed.")
        self._tokens = {
            "prompt": counter("prompt_tokens", "Tokens of prompts, cached or not."),
            "cached": counter("cached_tokens", "Tokens of prompts that the prompt cache had."),
            "completion": counter("completion_tokens", "Tokens that were generated."),
        }
        self._seconds = counter("compute_seconds", "Time spent in each phase.", "phase")
        self._rates = gauge("tokens_per_second", "The last request's rate in each phase.", "phase")

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def count_request(self, model: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(model, route, status).inc()
        self._durations.labels(model).observe(seconds)

    def waiting(self, model: str) -> "Wait":
        return Wait(self._waiting.labels(model))

    @contextmanager
    def running(self, model: str, job: Job) -> Iterator[None]:
        """Counts the work even if its client has hung up."""
        try:
            with self._running.labels(model).track_inprogress():
                yield
        finally:
            for kind, counter in self._tokens.items():
                counter.labels(model).inc(job.tokens[kind])
            for phase, rate in zip(("prefill", "decode"), job.rates, strict=True):
                self._seconds.labels(model, phase).inc(job.seconds[phase])
                if rate:
                    self._rates.labels(model, phase).set(rate)


class Wait:
    """A request's count among the waiting. Any thread may end it, and more than once."""

    def __init__(self, gauge: Gauge) -> None:
        gauge.inc()
        self._gauges = [gauge]  # Popping is atomic, so only one thread counts down.

    def end(self) -> None:
        try:
            self._gauges.pop().dec()
        except IndexError:
            return


class _Memory(Collector):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def collect(self) -> Iterator[Metric]:
        held = GaugeMetricFamily(
            "jmodels_memory_bytes", "Memory that each loaded model holds.", labels=["model", "use"]
        )
        loaded = {entry.listing.name: entry for entry, _ in self._catalog.loaded()}
        for name, entry in loaded.items():
            model = entry.model
            held.add_metric([name, "weights"], entry.facts.weight_bytes)
            held.add_metric([name, "prompt_cache"], model.cached_bytes if model else 0)
        yield held
        yield GaugeMetricFamily("jmodels_models_loaded", "Models in memory.", len(loaded))
        yield GaugeMetricFamily("jmodels_free_memory_bytes", "Memory that is free.", free_memory())
