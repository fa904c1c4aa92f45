import threading

import pytest

from fedbeam.storage import map_on_threads


def test_results_keep_their_order_although_the_calls_overlap():
    everyone = threading.Barrier(4, timeout=60)

    def square(number):
        everyone.wait()
        return number * number

    assert map_on_threads(square, range(12), threads=4) == [n * n for n in range(12)]


def test_an_error_waits_for_the_calls_under_way_and_starts_no_others():
    both, failed, ended = threading.Barrier(2, timeout=60), threading.Event(), []

    def work(number):
        both.wait()
        if number == 0:
            failed.set()
            raise ValueError("the first")
        failed.wait(60)
        ended.append(number)
        raise ValueError("a later one")

    with pytest.raises(ValueError, match="the first"):
        map_on_threads(work, range(100), threads=2)

    assert ended == [1]
