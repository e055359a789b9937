"""No task is lost in silence, however its process ends and whichever `task_done()` meant."""

import os
import queue
import signal

import pytest
from support import Child, hang, in_thread, run_script, stuck

import shmres


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def filled(count):
    tasks = shmres.JoinableQueue(shared_name="tasks")
    for number in range(count):
        tasks.put(number)
    return tasks


def finish(tasks):
    done = []
    while True:
        try:
            done.append(tasks.get(timeout=0.1))
        except queue.Empty:
            return done
        tasks.task_done()


@pytest.mark.parametrize(
    ("ending", "is_a_death"),
    [
        ("sys.exit(1)", True),
        ("raise SystemExit('it failed')", True),
        ("1 / 0", True),
        ("sys.exit(0)", False),
        ("sys.exit()", False),
        ("code.InteractiveInterpreter().runsource('1 / 0')", False),
    ],
)
def test_a_main_programs_exit_code_says_whether_it_died(ending, is_a_death):
    tasks, barrier = filled(1), shmres.Barrier(1, shared_name="round")
    start = "import code, sys; tasks = shmres.attach('tasks'); tasks.get()"
    run_script(f"{start}; shmres.attach('round').wait(); {ending}", check=False)
    assert (finish(tasks), barrier.broken) == ([0] * is_a_death, is_a_death)


@pytest.mark.parametrize("code", [0, 1])
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_so_does_that_of_a_child_of_the_multiprocess_package(method, code):
    pytest.importorskip("multiprocess")
    barrier = shmres.Barrier(1, shared_name="round")
    run_script(f"""
        barrier = shmres.attach("round")
        import multiprocess

        def work(barrier):
            barrier.wait()
            raise SystemExit({code})

        child = multiprocess.get_context({method!r}).Process(target=work, args=(barrier,))
        child.start(), child.join()
        """)
    assert barrier.broken == bool(code)


@pytest.mark.parametrize("from_a_thread", [False, True])
def test_a_death_brings_back_all_that_may_be_unfinished(from_a_thread):
    def work():
        tasks.get(), tasks.task_done(), tasks.get(), tasks.get(), tasks.get()
        for _ in range(2):
            in_thread(tasks.task_done).result() if from_a_thread else tasks.task_done()
        die()

    tasks = filled(5)
    Child(work).process.join()
    assert sorted(finish(tasks)) == [1, 2, 3, 4]
    tasks.join(timeout=0)


def test_tasks_are_let_go_once_all_of_them_are_done():
    def work():
        for call in [tasks.get] * 3 + [tasks.task_done] * 3:
            call()
        die()

    tasks = filled(3)
    Child(work).process.join()
    assert finish(tasks) == []
    tasks.join(timeout=0)


def test_a_normal_exit_leaves_unfinished_only_those_that_were():
    tasks = filled(3)
    Child(lambda: [tasks.get(), tasks.get(), tasks.get(), tasks.task_done()]).result()
    tasks.task_done(), tasks.task_done()
    tasks.join(timeout=0)
    with pytest.raises(ValueError, match="too many times"):
        tasks.task_done()


@pytest.mark.parametrize("dies", [False, True])
def test_a_worker_that_is_always_one_ahead_keeps_few_and_its_death_is_reported(dies):
    def work():
        tasks.get()
        for _ in range(499):
            tasks.get(), tasks.task_done()
        assert tasks.stats()["leased"] <= 102
        die() if dies else tasks.task_done()

    tasks = filled(500)
    Child(work).process.join()
    if dies:
        with pytest.raises(shmres.WorkerError, match="a task may be lost"):
            tasks.join()
        assert (tasks.failed(), finish(tasks)) == ([], list(range(399, 500)))
    tasks.join(timeout=0)


def test_a_death_after_another_process_has_had_to_guess_is_reported():
    tasks = filled(2)
    slow, _quick = (stuck(lambda hang: (tasks.get(), hang())) for _ in range(2))
    tasks.task_done()
    slow.kill()
    with pytest.raises(shmres.WorkerError, match="could not tell which"):
        tasks.join()
    assert finish(tasks) == [0]


def test_a_guess_outlasts_its_holders_own_tasks():
    def slow(hang):
        tasks.get(), has_got.set(), was_marked.wait()
        tasks.get(), tasks.task_done(), is_through.set(), hang()

    tasks, has_got, was_marked, is_through = filled(3), *(shmres.Event() for _ in range(3))
    worker = Child(slow, hang)
    has_got.wait()
    _quick = stuck(lambda hang: (tasks.get(), hang()))
    tasks.task_done(), was_marked.set(), is_through.wait(), worker.kill()
    assert finish(tasks) == [0, 2]


def test_detaching_as_an_exception_passes_sends_the_task_back():
    def work():
        try:
            tasks.get() / 0
        finally:
            tasks.detach()

    tasks = filled(1)
    Child(work).process.join()
    assert finish(tasks) == [0]
