"""Execution of generators in a thread pool."""

import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress


def iterate_in_threads[Item, Result](
    produce_results: Callable[[Item], Generator[Result]],
    items: Sequence[Item],
    thread_count: int,
    buffer_size: int,
) -> Generator[Result]:
    """Yield the results of `produce_results` for all `items`, preserving each item's order.

    PyAV and OpenCV release the GIL, so threads decode in parallel with no copying between
    processes. Closing this generator closes the producers at their next `yield`.
    """
    results: queue.Queue[tuple[Result] | BaseException | None] = queue.Queue(buffer_size)
    stop_event = threading.Event()

    def process_item(item: Item) -> None:
        try:
            with closing(produce_results(item)) as generator:
                while not stop_event.is_set():
                    results.put((next(generator),))
        except StopIteration:
            pass
        except BaseException as error:
            results.put(error)
        finally:
            results.put(None)

    with ThreadPoolExecutor(thread_count) as pool:
        futures = [pool.submit(process_item, item) for item in items]
        try:
            for _ in items:
                while (result := results.get()) is not None:
                    if isinstance(result, BaseException):
                        raise result
                    yield result[0]
        finally:
            stop_event.set()
            pool.shutdown(wait=False, cancel_futures=True)
            while not all(future.done() for future in futures):
                with suppress(queue.Empty):
                    results.get(timeout=0.05)
