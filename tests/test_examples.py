import gzip
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import DEADLINE

EXAMPLES = Path(__file__).parent.parent / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")
needs_fashion = pytest.mark.skipif(not FASHION.exists(), reason="needs dataset-fashion-mnist")


def start(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def output(process):
    try:
        text = process.communicate(timeout=DEADLINE)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return text


def last_accuracy(text):
    return float(re.findall(r"test accuracy ([\d.]+)%", text)[-1])


@needs_fashion
def test_the_demo_reads_every_fashion_record_with_its_own_label(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    from train_classifier import Images

    images = Images(FASHION, "train")
    assert (len(images), images.pixels.sum(dtype=np.int64)) == (60_000, 3_431_114_169)
    stored_images = gzip.decompress((FASHION / "train-images-idx3-ubyte.gz").read_bytes())[16:]
    stored_labels = gzip.decompress((FASHION / "train-labels-idx1-ubyte.gz").read_bytes())[8:]
    assert (images.pixels.tobytes(), images.labels.tobytes()) == (stored_images, stored_labels)


@needs_fashion
@pytest.mark.slow
def test_the_demo_learns_fashion_and_kills_change_no_weight(capfd):
    text = output(start("train_classifier.py", FASHION))
    assert "synthetic" not in text
    assert last_accuracy(text) > 80
    assert text.count("kill -9") == capfd.readouterr().err.count("another takes over") == 3
    assert text.endswith("The weights are the same, bit for bit.\n")


@pytest.mark.slow
def test_without_data_the_demo_says_that_it_is_synthetic():
    text = output(start("train_classifier.py", "--epochs=1"))
    assert "synthetic" in text
    assert last_accuracy(text) > 50


@pytest.mark.parametrize("roles", [("send", "receive"), ("receive", "send")])
def test_two_programs_meet_by_name(roles):
    programs = [start("meet_by_name.py", role) for role in roles]
    assert "".join(map(output, programs)) == "hello from\nanother program\n"


def test_words_become_ids(tmp_path):
    (tmp_path / "text").write_text("To be, or\n\nnot to be\n" + " ".join(map(str, range(2006))))
    text = output(start("words_to_ids.py", tmp_path / "text"))
    assert text == "3 lines, 2,012 tokens, 10 outside the 2,000 words\n"


@pytest.mark.slow
def test_actors_follow_the_learner():
    payouts = re.findall(r"payout ([\d.]+)", output(start("learner_and_actors.py")))
    assert float(payouts[0]) < 0.5 < 0.8 < float(payouts[-1])


@pytest.mark.slow
def test_the_embeddings_loss_falls():
    losses = re.findall(r"loss ([\d.]+)", output(start("train_embeddings.py")))
    assert float(losses[-1]) < float(losses[0]) / 10


@needs_fashion
@pytest.mark.slow
def test_jpegs_are_decoded_in_the_first_epoch_only():
    text = output(start("train_on_jpegs.py", "--count=1000"))
    assert re.findall(r"([\d,]+) decoded", text) == ["1,000", "0", "0"]
    assert float(re.findall(r"accuracy ([\d.]+)%", text)[-1]) > 55
