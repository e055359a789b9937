"""A restored buffer goes on exactly as the original does, and damage is refused."""

import io
import os
import struct
import tarfile
from collections import Counter

import numpy as np
import pytest
from support import TESTS, segment_path
from test_store.test_damage import checksum_of

import shmres
from shmres import DataLossError, DeadlineExceededError, InvalidArgumentError, ReplayBuffer
from shmres.checkpoint.format import read_manifest, write_manifest

SAVED = TESTS / "saved"
WIDTHS = {"small": 2, "large": 1100}


def used(name, **options):
    """Steps 2 to 7 of two interleaved episodes. The even one is over. saved/ holds this too."""
    buffer = ReplayBuffer(
        6,
        {"obs": int, "reward": "f4"},
        [(WIDTHS[name],), ()],
        alpha=0.5,
        min_size=2,
        samples_per_insert=4,
        tolerance=20,
        shared_name=name,
        **options,
    )
    for key in range(8):
        after = key - 2 if key > 1 else None
        step = {"obs": np.full(WIDTHS[name], key), "reward": key / 2}
        buffer.add(step, key**2, after=after, last=key == 6)
    buffer.update_priorities(buffer.sample(5).keys, 1)
    return buffer


def future_of(buffer, name):
    step = {"obs": np.full(WIDTHS[name], 8), "reward": 4}
    for after in (5, 6):
        with pytest.raises(InvalidArgumentError, match=f"key {after}"):
            buffer.add(step, after=after)
    seen = [buffer.add(step, after=7, timeout=0)]
    with pytest.raises(DeadlineExceededError):  # noqa: PT012
        for _ in range(100):
            data, *rest = buffer.sample(6, window=(-2, 1), timeout=0)
            seen += [array.tolist() for array in (*data.values(), *rest)]
    return seen


@pytest.mark.parametrize("name", WIDTHS)
def test_steps_priorities_links_keys_counts_and_draws_are_kept(name, tmp_path):
    original = used(name)
    shmres.save(tmp_path / "file", [original])
    copy = shmres.restore(tmp_path / "file", container="other")[name]
    assert copy.stats() | {"container": original.container} == original.stats()
    assert future_of(copy, name) == future_of(original, name)
    original.close(), shmres.save(tmp_path / "file", [original])
    assert shmres.restore(tmp_path / "file", container="third")[name].is_closed()


def saved_segment(name):
    if os.sysconf("SC_PAGE_SIZE") != 4096:
        pytest.skip("a segment's layout depends on the page size")
    with tarfile.open(SAVED / "replay_segments_1.tar.xz") as archive:
        return archive.extractfile(name).read()


@pytest.mark.parametrize("name", WIDTHS)
@pytest.mark.parametrize("source", ["checkpoint", "segment"])
def test_what_version_1_stored_still_opens(source, name, container):
    if source == "checkpoint":
        buffer = shmres.restore(SAVED / "replay_1.ckpt", container=container)[name]
    else:
        segment_path(name).write_bytes(saved_segment(name))
        buffer = shmres.attach(name)
    assert future_of(buffer, name) == future_of(used(name, seed=1, container="fresh"), name)
    buffer.destroy()


def use_or_refuse(open_it, outcomes):
    try:
        with open_it() as buffer:
            buffer._core.check()
            outcomes["used"] += 1
            buffer.sample(6, window=(-9, 9), timeout=0)
            buffer.add_many(buffer.sample(6, timeout=0).data, timeout=0)
    except DataLossError:
        outcomes["refused"] += 1
    except (DeadlineExceededError, shmres.CancelledError, shmres.OutOfRangeError):
        pass


WRONG_WORDS = [struct.pack("<q", -3), struct.pack("<q", 7), struct.pack("<d", np.nan)]


def test_a_wrong_word_under_right_checksums_is_refused_or_harmless(container, tmp_path):
    whole, outcomes = (SAVED / "replay_1.ckpt").read_bytes(), Counter()
    entry = next(one for one in read_manifest(io.BytesIO(whole), "") if one.key == "small")
    body = whole[entry.offset :][: entry.length]
    wrong = [
        (body[:place] + word + body[place + 8 :], entry.state)
        for place in range(0, len(body) - 8, 4)
        for word in WRONG_WORDS
    ]
    for key in entry.state:
        wrong += [(body, entry.state | {key: value}) for value in (2**64 - 1, -1, 0.5, None, "1")]
        wrong.append((body, {other: entry.state[other] for other in entry.state if other != key}))
    for data, state in wrong:
        file = io.BytesIO(bytes(64) + data)
        write_manifest(file, [entry._replace(offset=64, state=state, checksum=checksum_of(data))])
        (tmp_path / "file").write_bytes(file.getvalue())
        use_or_refuse(
            lambda: shmres.restore(tmp_path / "file", container=container)["small"], outcomes
        )
    assert min(outcomes["refused"], outcomes["used"]) > 30


def test_a_wrong_word_in_a_persistent_segment_is_refused_or_harmless():
    whole, outcomes = saved_segment("large"), Counter()
    words = np.frombuffer(whole, np.int64)
    places = np.flatnonzero(words[512 : -8 * 1101]) + 512  # of the body, up to the steps' bytes
    for place in 8 * np.unique([places, places + 1]):
        for word in WRONG_WORDS:
            segment_path("large").write_bytes(whole[:place] + word + whole[place + 8 :])
            use_or_refuse(lambda: shmres.attach("large"), outcomes)
            segment_path("large").unlink()
    assert min(outcomes["refused"], outcomes["used"]) > 20
