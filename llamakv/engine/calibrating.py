"""Measuring a model's bias among some labels, before the requests that have those labels run.

A small model favours some labels whatever the text, often by more than the text can outweigh. The bias is its mean
answer to the labels' probes. They hold nothing of any row, so a row's answer does not depend on the other rows.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import numpy as np
import numpy.typing as npt

from llamakv.llama.adapters import adapter_settings
from llamakv.prefix.identity import salted
from llamakv.request import Done, Event, Failed, Request, Scores, Staging

Bias = npt.NDArray[np.float64]
"""For each label, the number that its probability is divided by."""

_REMEMBERED_BIASES = 64
# As a share of an even probability. It bounds the correction for a label that no probe brings out.
_LEAST_BIAS = 0.1


@dataclass(eq=False)
class _Measurement:
    key: Hashable
    answers: dict[Request, list[float]]
    """Each probe's probabilities."""
    unfinished: int
    held: dict[Request, None] = field(default_factory=dict)
    """The requests that wait for it, in order of arrival."""
    error: Exception | None = None


class Calibrator:
    """Stands between a scheduler's callers and its queue, and holds requests back until their bias is known."""

    def __init__(self, enqueue: Callable[[Request, Bias | None], None]) -> None:
        self._enqueue = enqueue
        self._biases: OrderedDict[Hashable, Bias] = OrderedDict()
        self._running: dict[Hashable, _Measurement] = {}
        self._probes: dict[Request, _Measurement] = {}

    def add(self, request: Request) -> None:
        """Enqueue `request`, or else the probes that it must wait for."""
        if request.labels is None or not request.labels.probes:
            self._enqueue(request, None)
            return
        key = _key_of(request)
        if key in self._biases:
            self._biases.move_to_end(key)
            self._enqueue(request, self._biases[key])
            return
        if key not in self._running:
            self._start(key, request)
        self._running[key].held[request] = None

    def release(self, request: Request) -> None:
        """Enqueue `request` now if it is being held back, so that the scheduler can cancel it."""
        measurement = self._running.get(_key_of(request))
        if measurement and request in measurement.held:
            del measurement.held[request]
            self._enqueue(request, None)

    def take(self, events: list[tuple[Request, Event]]) -> list[tuple[Request, Event]]:
        """Keep the probes' events, and return the others."""
        others = []
        for request, event in events:
            measurement = self._probes.get(request)
            if measurement is None:
                others.append((request, event))
            elif isinstance(event, Scores):
                measurement.answers[request] = list(event.probabilities.values())
            elif isinstance(event, Done | Failed):
                del self._probes[request]
                measurement.unfinished -= 1
                if isinstance(event, Failed):
                    measurement.error = event.error
                if not measurement.unfinished:
                    others += self._finish(measurement)
        return others

    def _start(self, key: Hashable, request: Request) -> None:
        assert request.labels
        labels = replace(request.labels, probes=())
        # They are private, so that they are neither stored nor counted as the user's requests.
        probes = [
            Request(prompt, 1, request.adapters, request.namespace, labels=labels, is_private=True)
            for prompt in request.labels.probes
        ]
        if request.staging:
            # A seeded request must repeat to the bit. So its probes start in an empty context, and under a namespace
            # in which nothing is ever stored, since a hit would split their prompts in another way.
            namespace, staging = salted(request.namespace, "label probes"), Staging(object(), 0)
            probes = [
                replace(probe, namespace=namespace, staging=staging, storing="none", is_repeatable=True)
                for probe in probes
            ]
        self._running[key] = measurement = _Measurement(key, {probe: [] for probe in probes}, len(probes))
        for probe in probes:
            self._probes[probe] = measurement
            self._enqueue(probe, None)

    def _finish(self, measurement: _Measurement) -> list[tuple[Request, Event]]:
        """Enqueue the requests that waited. If a probe failed, return their failures instead."""
        del self._running[measurement.key]
        if measurement.error:
            return [(request, Failed(measurement.error)) for request in measurement.held]
        mean = np.mean(list(measurement.answers.values()), axis=0)
        self._biases[measurement.key] = bias = mean + _LEAST_BIAS / len(mean)
        if len(self._biases) > _REMEMBERED_BIASES:
            self._biases.popitem(last=False)
        for request in measurement.held:
            self._enqueue(request, bias)
        return []


def _key_of(request: Request) -> Hashable:
    return request.labels, repr(adapter_settings(request.adapters)), request.namespace, request.staging is None
