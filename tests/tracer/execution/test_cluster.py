import os
import signal

import pytest

import tracer
from tests.support.planted_faults import FAULTS

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


def trace(**options):
    model, target, data, _ = FAULTS["mask_of_float_minimum"][0](0)
    return tracer.trace(model, data, target=target, batch_size=4, **options)


def test_a_cluster_gives_the_report_of_one_process(client):
    assert trace(scheduler=client.scheduler.address).to_json() == trace().to_json()


def test_also_when_a_worker_dies(client):
    victims = list(client.run(os.getpid).values())[:1]

    def kill_once(stage, done, total):
        if stage == "Measuring units" and done == 2 and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    assert trace(scheduler=client, progress=kill_once).to_json() == trace().to_json()
    assert victims == []


def test_an_address_that_is_none():
    with pytest.raises(tracer.InputError, match="tcp://host:port"):
        trace(scheduler="nonsense://")
