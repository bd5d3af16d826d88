"""Native libraries write past `sys.stdout` and `sys.stderr`."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def silenced() -> Iterator[None]:
    """Drops what native libraries print."""
    with ExitStack() as stack, open(os.devnull, "wb") as nowhere:
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            if stream is not None:
                stream.flush()
                saved = os.dup(descriptor)
                stack.callback(os.close, saved)
                stack.callback(os.dup2, saved, descriptor)
                stack.callback(stream.flush)
                os.dup2(nowhere.fileno(), descriptor)
        yield
