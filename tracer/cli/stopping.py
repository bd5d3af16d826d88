"""Ctrl-C, a polite kill and a closed terminal end a command with one line, after it has cleared its temporary files."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_BY_SIGNAL = 128  # plus its number is the exit status, as in a shell
_WORDS = {signal.SIGINT: "Interrupted", signal.SIGTERM: "Terminated"}
if sys.platform != "win32":
    _WORDS[signal.SIGHUP] = "Hung up"


class _Terminated(BaseException):
    pass


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    received: list[signal.Signals] = []

    def stop(number: int, frame: object) -> None:
        received.append(signal.Signals(number))
        # A plan takes a KeyboardInterrupt as the end of its search, and goes on to write what it has.
        raise KeyboardInterrupt if number == signal.SIGINT else _Terminated

    is_main = threading.current_thread() is threading.main_thread()
    heard = [number for number in _WORDS if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    earlier = {number: signal.signal(number, stop) for number in heard}
    try:
        yield
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else None
        # A library that is being imported may turn the interrupt into an error of any kind.
        was_stopped = status == _BY_SIGNAL + signal.SIGINT or (received and status not in (0, 1, 2))
        if not was_stopped:
            raise
        number = received[-1] if received else signal.SIGINT
        with suppress(OSError):  # after a hang-up there is no terminal
            print(f"{_WORDS[number]}. No file is left half-written.", file=sys.stderr)
        sys.exit(_BY_SIGNAL + number)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
