"""The queue against behaviour recorded from TensorFlow."""

import numpy as np
import pytest
from support import DEADLINE, in_thread, recorded_cases, recorded_error, recording, until_stat

import shmres

# In TensorFlow a blocked batch holds elements and close() blocks. Here a batch is all or nothing
# and close() returns at once, so these steps, by case and index, end differently.
DEPARTURES = {
    "partial_batch_restored": {
        2: {"expect": 6},
        5: {"expect": [[5, 0, 2, 3, 1, 4]]},  # no draws were spent on the batch that failed
    },
    "partial_up_to_redrawn": {1: {"expect": [[5, 0, 2, 3, 1, 4]]}, 2: {"expect": 6}},
    "close_waits_for_pending_enqueue": {2: {"background": False}, 3: {"expect": True}},
}


def create(attrs):
    return shmres.RandomShuffleQueue(**attrs)


def perform(queue, step):
    operation = getattr(queue, step["op"])
    if "values" in step:
        return operation(tuple(step["values"]) if len(step["values"]) > 1 else step["values"][0])
    if "n" in step:
        return operation(step["n"])
    if step["op"] == "close":
        return operation(step.get("cancel_pending_enqueues", False))
    return operation()


def verify(step, outcome):
    if "error" in step:
        with pytest.raises(recorded_error(step["error"])):
            outcome()
        return
    result = outcome()
    if step["op"].startswith("dequeue"):
        result = [part.tolist() for part in (result if isinstance(result, tuple) else [result])]
    assert result == step.get("expect")


@pytest.mark.parametrize("case", recorded_cases("random_shuffle_queue"))
def test_recorded_case(case):
    if "error" in case:
        with pytest.raises(recorded_error(case["error"])):
            create(case["attrs"])
        return
    queue, running = create(case["attrs"]), []
    if "batch_over_capacity" in case["tags"]:
        check_batch_over_capacity(queue, case["steps"])
        return
    for index, recorded in enumerate(case["steps"]):
        step = recorded | DEPARTURES.get(case["name"], {}).get(index, {})
        if step.get("background"):
            running.append((step, in_thread(perform, queue, step)))
            until_stat(queue, step["op"].split("_")[0] + "s_pending", 1)
        else:
            verify(step, lambda step=step: perform(queue, step))
        for earlier, future in running:
            if earlier["done_after"] == index:
                verify(earlier, lambda future=future: future.result(DEADLINE))


def check_batch_over_capacity(queue, steps):
    """A batch that cannot be all or nothing is refused, and smaller ones get every element."""
    enqueuing = in_thread(perform, queue, steps[0])
    with pytest.raises(shmres.InvalidArgumentError, match="at most 3"):
        perform(queue, steps[1])
    until_stat(queue, "size", 4)
    drawn = queue.dequeue_many(3).tolist()
    assert drawn == steps[1]["expect"][0][:3]
    queue.close()
    drawn += [value for batch in queue.batches(3) for value in batch]
    enqueuing.result(DEADLINE)
    assert sorted(drawn) == steps[0]["values"][0]


@pytest.mark.parametrize("philox", recording("random_shuffle_queue")["philox"])
def test_recorded_draws(philox):
    pool = list(range(100_003))
    queue = shmres.RandomShuffleQueue(None, 0, int, (), seed=philox["seed"], seed2=philox["seed2"])
    queue.enqueue_many(np.array(pool))
    for draw in philox["draws"]:
        place = draw % len(pool)
        assert queue.dequeue() == pool[place]
        pool[place] = pool[-1]
        pool.pop()
