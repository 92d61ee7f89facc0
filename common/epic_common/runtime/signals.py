"""SIGINT and SIGTERM handling: immediate, or deferred until a loop has saved its state."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RETRY_SECONDS = 0.02


@contextmanager
def raise_on_stop_signal() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGINT or SIGTERM, even inside a library or a finalizer."""
    stop_event = threading.Event()
    timers = []
    previous_hook = sys.unraisablehook

    def raise_interrupt(_signal_number: int, _frame: object) -> None:
        stop_event.set()
        raise KeyboardInterrupt

    def handle_unraisable(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            # Resend the signal later: an exception raised in this hook would be ignored too.
            timers.append(threading.Timer(_RETRY_SECONDS, _signal_main_thread))
            timers[-1].start()
        else:
            previous_hook(unraisable)

    with _install_handler(raise_interrupt):
        sys.unraisablehook = handle_unraisable
        try:
            yield
        except Exception as error:
            if stop_event.is_set():
                raise KeyboardInterrupt from error
            raise
        finally:
            sys.unraisablehook = previous_hook
            for timer in timers:
                timer.cancel()


def _signal_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # Unix only. It also interrupts a blocking call.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    else:
        signal.raise_signal(signal.SIGTERM)


@contextmanager
def defer_stop_signals() -> Iterator[threading.Event]:
    """Defer SIGINT and SIGTERM: set the yielded event, and raise `KeyboardInterrupt` on exit.

    A SIGINT that arrives after the event is set raises immediately.
    """
    stop_event = threading.Event()

    def request_stop(signal_number: int, _frame: object) -> None:
        if stop_event.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        stop_event.set()

    with _install_handler(request_stop):
        yield stop_event
    if stop_event.is_set():
        raise KeyboardInterrupt


@contextmanager
def _install_handler(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install `handler` for SIGINT and SIGTERM during the block, if this is the main thread."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = STOP_SIGNALS if is_main_thread else ()
    previous_handlers = {
        signal_number: signal.signal(signal_number, handler)
        for signal_number in signal_numbers
        if signal.getsignal(signal_number) != signal.SIG_IGN  # Background jobs ignore SIGINT.
    }
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)
