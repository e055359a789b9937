"""Workers turn text into ids through one shared vocabulary, and feed a padded queue."""

import argparse
import collections
import multiprocessing
import pydoc_data.topics
import re
from pathlib import Path

import shmres

WORKERS, VOCABULARY_SIZE, PADDING = 3, 2000, -1


def words_of(line):
    return re.findall(r"\w+", line.lower())


def count_words(lines):
    """Only one worker runs this. If it dies, another takes over."""
    counts = collections.Counter(word for line in lines for word in words_of(line))
    common = [word for word, _ in counts.most_common(VOCABULARY_SIZE)]
    return common, range(len(common))


def tokenize(worker, lines, vocabulary, queue):
    with queue.producer():
        vocabulary.initialize_once(lambda: count_words(lines))
        for line in lines[worker::WORKERS]:
            if words := words_of(line):
                queue.enqueue(vocabulary.lookup(words))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="default: Python's own help text")
    file = parser.parse_args().file
    text = file.read_text("utf-8-sig") if file else "".join(pydoc_data.topics.topics.values())

    vocabulary = shmres.HashTable(str, "int32", num_oov_buckets=100)
    queue = shmres.RandomShuffleQueue(1000, 500, "int32", (None,), producers=WORKERS)
    for worker in range(WORKERS):
        arguments = (worker, text.splitlines(), vocabulary, queue)
        multiprocessing.Process(target=tokenize, args=arguments, daemon=True).start()

    lines = tokens = unknown = 0
    for ids, lengths in queue.batches(32, pad_value=PADDING, return_lengths=True):
        lines, tokens = lines + len(ids), tokens + lengths.sum()
        unknown += (ids >= len(vocabulary)).sum()
    print(f"{lines:,} lines, {tokens:,} tokens, {unknown:,} outside the {len(vocabulary):,} words")


if __name__ == "__main__":
    main()
