import itertools
import threading

from unweight.codec.workers import ordered_map


def test_results_keep_their_order_and_work_stays_a_few_items_ahead():
    items = itertools.count()
    assert list(itertools.islice(ordered_map(str, items, 2), 50)) == [str(i) for i in range(50)]
    assert next(items) <= 55


def test_abandoning_the_results_does_not_wait_for_the_workers():
    release, finished = threading.Event(), []

    def work(item):
        release.wait(30 if item else 0)
        finished.append(item)

    results = ordered_map(work, range(9), 2)
    next(results)
    results.close()
    assert finished == [0]
    release.set()
