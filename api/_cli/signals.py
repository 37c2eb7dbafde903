"""Waiting for the signal to stop."""

from __future__ import annotations

import functools
import os
import selectors
import signal
import socket

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def outlive_warnings() -> None:
    """A scheduler sends these to a whole job as its time runs out, which is when the program saves a checkpoint."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) is signal.SIG_DFL:  # A site's own handler stays.
            signal.signal(number, lambda *_: None)  # Child processes would inherit SIG_IGN.


def spare_forks() -> None:
    """A forked child gets the usual signals back, as `multiprocessing` needs in order to end it.

    It would otherwise outlive SIGTERM, and write that to its parent's wake-up socket, so that the parent stopped.
    """

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def in_child() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    # The parent may signal the child before that has run.
    block = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, STOP_SIGNALS)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)


class StopSignal:
    """Takes over SIGINT and SIGTERM, so that they end a wait instead of raising wherever the program happens to be."""

    def __init__(self) -> None:
        # The system may hand a signal to any thread, but the wake-up socket is written whichever it picks.
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: None)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether one of the signals came. It may say no before the timeout."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._reader, selectors.EVENT_READ)
            return bool(selector.select(timeout)) and any(number in STOP_SIGNALS for number in self._reader.recv(256))

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        self._reader.close()
        self._writer.close()
