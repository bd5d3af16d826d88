"""Models with state: the samples are steps, and a target lives with the state that it made itself."""

import threading
from collections.abc import Mapping

from tracer.core.protocols import Arrays, Batch, Data, Runner


class FedBack:
    """A runner of steps in any order. `state` gives the input that each output feeds, and `data` has golden's."""

    def __init__(self, runner: Runner, data: Data, state: Mapping[str, str]) -> None:
        self._runner, self._data, self._state = runner, data, state
        self._carried: list[Arrays] = [{}]  # into each step
        self._lock = threading.RLock()

    def __call__(self, batch: Batch) -> Arrays:
        (step,) = batch.samples
        with self._lock:
            while len(self._carried) <= step:
                self(self._data.load((len(self._carried) - 1,)))
            outputs = self._runner(Batch(batch.samples, {**batch.feed, **self._carried[step]}))
            if len(self._carried) == step + 1:
                self._carried.append({name: outputs[source] for source, name in self._state.items()})
        return outputs


def fed_back(runner: Runner, data: Data, state: Mapping[str, str]) -> Runner:
    return FedBack(runner, data, state) if state else runner
