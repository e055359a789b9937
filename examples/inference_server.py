"""A server batches the requests of actors as they come, and either side may be killed.

To show that, the supervisor kills one process after another, and starts each again.
"""

import argparse
import itertools
import multiprocessing
import time
import uuid

import numpy as np

import shmres

ACTORS, MAX_BATCH, FEATURES, ACTIONS = 4, 32, 64, 6
WEIGHTS = np.random.default_rng(0).integers(-9, 10, (FEATURES, ACTIONS))


def policy(observations):
    return (observations @ WEIGHTS).argmax(axis=-1)


def make_queues(actors):
    """One for all requests, and one for each actor's replies."""
    requests = shmres.FIFOQueue(
        2 * MAX_BATCH,
        {"actor": int, "id": "uint64", "observation": "int8"},
        {"actor": (), "id": (), "observation": (FEATURES,)},
        max_deliveries=None,  # Here a death is never the fault of a request.
    )
    # These have no bound, so that the server never waits for an actor that is dead.
    return requests, [shmres.FIFOQueue(None) for _ in range(actors)]


def serve(requests, replies, model=policy):
    while True:
        # It takes what is there, so batches grow with the load and a lone request never waits.
        # If this process dies inside the block, the next server gets the same requests.
        with requests.lease_up_to(MAX_BATCH, at_least=1) as batch:
            actions = model(batch["observation"])
            for actor, request_id, action in zip(batch["actor"], batch["id"], actions, strict=True):
                replies[actor].enqueue((int(request_id), int(action)))


def ask(requests, replies, actor, observation):
    request_id = uuid.uuid4().int % 2**64
    requests.enqueue({"actor": actor, "id": request_id, "observation": observation})
    # Others are for this actor's dead predecessor, or were sent again by a server's successor.
    return next(action for answered, action in replies[actor] if answered == request_id)


def act(requests, replies, actor, steps):
    chance = np.random.default_rng()
    while True:
        observation = chance.integers(-9, 10, FEATURES, "int8")
        is_right = ask(requests, replies, actor, observation) == policy(observation)
        steps["right" if is_right else "wrong"].add()


def start(target, *arguments):
    process = multiprocessing.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--steps", type=int, default=2000, help="between two kills")
    options = parser.parse_args()

    requests, replies = make_queues(ACTORS)
    steps = {"right": shmres.Counter(), "wrong": shmres.Counter()}
    roles = {"the server": (serve, requests, replies)}
    roles |= {f"actor {n}": (act, requests, replies, n, steps) for n in range(ACTORS)}
    processes = {name: start(*role) for name, role in roles.items()}

    began = time.monotonic()
    for name in itertools.islice(itertools.cycle(roles), options.kills):
        processes[name].kill()
        processes[name].join()
        processes[name] = start(*roles[name])
        steps["right"].wait_for(steps["right"].value + options.steps, timeout=60)
        print(f"killed {name}, and went on to {steps['right'].value:,} steps")
    rate = steps["right"].value / (time.monotonic() - began)
    print(f"{rate:,.0f} steps/s, {steps['wrong'].value} wrong answers")
    for process in processes.values():  # before us, so that we are the last and remove the queues
        process.kill()
        process.join()


if __name__ == "__main__":
    main()
