"""Lightning, Accelerate and transformers, for real. `make frameworks` runs these.

Importing a framework takes seconds, so each file in jobs/ is launched once on one process and once
on two gloo ranks, and makes many checks. Each of those is reported here as a test.
"""

import functools
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).with_name("jobs")
EXAMPLES = Path(__file__).parents[2] / "examples"
IN_THE_DOCS = re.findall(
    r"```py\n(.*?)```", (EXAMPLES.parent / "docs/how-to/frameworks.md").read_text(), re.S
)
FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
DEADLINE = 400
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
SHMRES_RUN = ["-m", "shmres", "run"]
LAUNCHERS = {
    ("with_lightning", 1): "shmres run",
    ("with_lightning", 2): "install",
    ("with_accelerate", 1): "shmres run -m",
    ("with_accelerate", 2): "torchrun",
    ("with_trainer", 1): "install",
    ("with_trainer", 2): "shmres run",
}
CHECKS = [
    pytest.param(job, ranks, name, marks=pytest.mark.xdist_group(f"{job}-{ranks}"))
    for job, ranks in LAUNCHERS
    for name in re.findall(r"^def check_(\w+)", (JOBS / f"{job}.py").read_text(), re.M)
]

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(DEADLINE + 30)]


def commands(job, ranks, folder):
    """The arguments and the environment of each process to start."""
    launcher = LAUNCHERS[job, ranks]
    program = {
        "install": [f"{job}.py", "--install"],
        "shmres run -m": [*SHMRES_RUN, "-m", job],
    }.get(launcher, [*SHMRES_RUN, f"{job}.py"])
    if launcher == "torchrun":  # Its ranks meet in a file, so that nothing listens on the network.
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]
        command = [*torchrun, f"--rdzv-endpoint={folder}/torchrun", *program]
        return [(command, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})]
    if ranks == 1:
        return [(program, {})]
    job_wide = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    job_wide |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}  # read, but never used
    return [(program, job_wide | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]


def run_all(commands, folder, cwd):
    """Gives their output, once all have ended well."""
    log, processes = folder / "log", []
    try:
        with log.open("w") as output:
            for arguments, more in commands:
                process = subprocess.Popen(
                    [sys.executable, *arguments],
                    cwd=cwd,
                    env=os.environ | QUIET | more | {"JOB_FOLDER": str(folder)},
                    stdout=output,
                    stderr=output,
                )
                processes.append(process)
        codes = [process.wait(DEADLINE) for process in processes]
    finally:
        for process in processes:
            process.send_signal(signal.SIGTERM)  # which torchrun passes on
            process.wait()
    assert not any(codes), log.read_text()[-8000:]
    return log.read_text()


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    @functools.cache
    def of(job, ranks):
        folder = tmp_path_factory.mktemp(f"{job}-{ranks}-")
        try:
            run_all(commands(job, ranks, folder), folder, JOBS)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            return str(error)  # so that the next test does not launch it again
        return [json.loads((folder / f"outcomes-{rank}").read_text()) for rank in range(ranks)]

    return of


@pytest.mark.parametrize(("job", "ranks", "name"), CHECKS)
def test_in_a_job(job, ranks, name, outcomes):
    everyone = outcomes(job, ranks)
    assert isinstance(everyone, list), everyone
    for outcome in everyone:
        assert outcome[name] == "passed", outcome[name]


@pytest.mark.parametrize("source", IN_THE_DOCS, ids=range(len(IN_THE_DOCS)))
def test_the_docs_run(source, tmp_path):
    (tmp_path / "example.py").write_text(source)
    run_all([(["example.py"], {})], tmp_path, tmp_path)


def test_no_framework_is_imported_unasked(tmp_path):
    program = """if True:
        import sys, shmres.torch
        shmres.torch.install()
        loader = shmres.torch.DataLoader(range(8), num_workers=1)
        loader.load_state_dict(loader.state_dict())
        assert len(list(loader)) == 8
        names = {"lightning", "pytorch_lightning", "accelerate", "transformers", "datasets"}
        assert not names & sys.modules.keys()
    """
    run_all([(["-c", program], {})], tmp_path, tmp_path)


def test_the_image_classifier_learns(tmp_path):
    arguments = ["classify_images.py", FASHION_MNIST, "--epochs=1"]
    output = run_all([(arguments, {})], tmp_path, EXAMPLES)
    assert "100%" in output
    assert float(re.findall(r"accuracy (0\.\d+)", output)[-1]) > 0.75


def test_gpt2_learns(tmp_path):
    output = run_all([(["tune_gpt2.py"], {})], tmp_path, EXAMPLES)
    before, after = map(float, re.search(r"loss (\S+) before, (\S+) after", output).groups())
    assert after < before * 0.75
