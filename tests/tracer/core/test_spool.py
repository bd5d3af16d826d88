import errno
import tempfile

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tracer.core import spool
from tracer.core.spool import Spool

ARRAYS = arrays.arrays(st.sampled_from(["f4", "f2", "i8", "?"]), arrays.array_shapes(min_dims=0, min_side=0))


@given(st.lists(ARRAYS, max_size=6), st.integers(0, 200))
def test_arrays_come_back_as_they_were_when_they_were_kept(values, held_bytes):
    kept = Spool(held_bytes)
    expected, readers = [one.T.copy() for one in values], [kept.keep(one.T) for one in values]
    for one in values:
        one[...] = 1
    for read, one in reversed(list(zip(readers, expected, strict=True))):
        read()[...] = 1
        assert (read().dtype, read().shape, read().tobytes()) == (one.dtype, one.shape, one.tobytes())


def test_a_file_is_not_used_again_while_an_array_of_it_is_wanted():
    read = Spool(0).keep(np.arange(5))
    for _ in range(5):
        Spool(0).keep(np.zeros(5, int))
    assert read().tolist() == [0, 1, 2, 3, 4]


def test_without_room_on_the_disk_an_array_stays_in_memory(monkeypatch):
    def refuse(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(spool, "_spare", [])
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert Spool(0).write(np.arange(3)) is None and Spool(0).keep(np.arange(3))().tolist() == [0, 1, 2]
