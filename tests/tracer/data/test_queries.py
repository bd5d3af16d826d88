"""A reranker is judged within each query, so no choice of samples may scatter a query's candidates."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracer
from tests.support.onnx_models import Net, with_weight
from tracer.data.datasets import Sampling


def reranker(queries, is_shuffled=False, scores=1):
    """Queries differ far more in their scores than the ten candidates of one do."""
    net = Net()
    query, candidate = np.repeat(np.arange(queries), 10), queries + np.arange(10 * queries)
    pairs = np.stack([query, candidate, candidate[::-1]], 1)
    pairs = net.rng.permutation(pairs) if is_shuffled else pairs
    table = np.concatenate([1000 * net.normal(queries, scores), net.normal(10 * queries, scores)])
    rows = net.op("Gather", table, net.input("input_ids", pairs), name="table")
    net.input("token_type_ids", np.tile([0, 1, 1], (len(pairs), 1)))
    model = net.model(net.op("ReduceSum", rows, np.array([1]), keepdims=0))
    return model, net.data


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_part_of_the_data_still_shows_that_the_order_within_queries_is_lost(is_shuffled):
    model, data = reranker(400, is_shuffled)
    reversed_order = with_weight(model, "table", lambda weight: np.concatenate([weight[:400], -weight[400:]]), slot=0)
    (output,) = tracer.trace(model, data, target=reversed_order, samples=200).outputs
    assert (output.task, output.verdict, output.best_kept) == ("ranking", "lost", 0)


def test_a_plan_holds_out_whole_queries():
    model, data = reranker(12, is_shuffled=True)
    target = with_weight(model, "table", lambda weight: weight + 0.01, slot=0)
    report = tracer.plan(model, data, target=target, goal="best_kept>=0.9", cost="macs")
    searched, held_out = (Counter(data["input_ids"][list(part.indices), 0]) for part in (report.search, report.holdout))
    assert [*searched.values(), *held_out.values()] == [10] * 12 and len(held_out) == 6


@given(st.lists(st.integers(2, 45), min_size=1, max_size=12), st.data())
def test_at_most_one_query_is_cut_to_fewer_than_ten_candidates(sizes, data):
    queries = np.repeat(np.arange(len(sizes)), sizes).tolist()
    count = data.draw(st.integers(1, len(queries)))
    chosen = Sampling(count, by_query=True).positions(len(queries), queries=lambda: queries)
    taken = Counter(queries[at] for at in chosen)
    assert len(set(chosen)) == count
    assert sum(size < min(sizes[query], 10) for query, size in taken.items()) <= 1


def test_a_classifier_of_pairs_gets_samples_from_all_over_the_data():
    """Its bounds count each sample as independent, which the ten pairs of one premise are not."""
    model, data = reranker(400, scores=3)
    report = tracer.trace(model, data, target=model, samples=32)
    assert len({at // 10 for at in report.provenance.positions}) == 32
