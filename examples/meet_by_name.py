"""Two separately started programs meet by name. Run both, in either order:

python examples/meet_by_name.py send
python examples/meet_by_name.py receive
"""

import argparse

import shmres

parser = argparse.ArgumentParser(description="Pass words from one program to another.")
parser.add_argument("role", choices=["send", "receive"])
role = parser.parse_args().role

queue = shmres.FIFOQueue(8, str, producers=1, shared_name="greetings")

if role == "send":
    with queue.producer():
        queue.enqueue_many(["hello", "from", "another", "program"])
    queue.wait_drained()  # Leaving sooner could end the queue before the receiver has come.
else:
    for words in queue.batches(2):
        print(*words)
