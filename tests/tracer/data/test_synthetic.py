import numpy as np
import pytest

from tracer.core.errors import InputError
from tracer.core.protocols import InputSpec
from tracer.data import parse_shapes, random_data

SPECS = [InputSpec("ids", np.dtype("i8"), (None, None)), InputSpec("pixels", np.dtype("f4"), (None, 3, 4))]


@pytest.mark.parametrize("text", ["ids=1x7", "ids=1X7", "ids = [1, 7]", "ids=(1,7)", "ids=1 7", "ids=1 x 7"])
def test_shapes_are_read_as_they_are_typed(text):
    assert parse_shapes([text]) == {"ids": (1, 7)}


def test_a_sample_depends_on_the_seed_and_not_on_its_batch():
    data = random_data(SPECS, {"ids": (1, 7)}, 6, 1)
    batch = data.load((0, 1, 2)).feed
    assert [(x.shape, x.dtype) for x in batch.values()] == [((3, 7), np.int64), ((3, 3, 4), np.float32)]
    np.testing.assert_array_equal(data.load((2,)).feed["pixels"][0], batch["pixels"][2])
    assert not np.array_equal(random_data(SPECS, {"ids": (1, 7)}, 6, 2).load((0, 1, 2)).feed["pixels"], batch["pixels"])
    assert "random" in data.label
    assert "prove little" in data.notes[0]


def test_a_given_batch_size_holds_for_every_free_first_axis():
    data = random_data(SPECS, {"ids": (4, 7)}, 2)
    assert data.split([0, 1], 8) == [(0,), (1,)]
    assert [x.shape for x in data.load((0,)).feed.values()] == [(4, 7), (4, 3, 4)]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ([], "--shape ids=1xN"),
        (["ids=-1x7"], "Cannot read"),
        (["idz=1x7"], "Name one of: ids, pixels"),
        (["ids=1x7", "pixels=1x4x3"], "Change only the free axes"),
        (["ids=99999x99999"], "passes"),
        (["ids=1x7", "ids=1x8"], "twice"),
    ],
)
def test_a_bad_shape_names_the_fix(texts, cause):
    with pytest.raises(InputError, match=cause):
        random_data(SPECS, parse_shapes(texts))
