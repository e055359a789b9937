import re
from pathlib import Path

import pytest
from support import run_script

from shmres import (
    LINE_NUMBER,
    WHOLE_LINE,
    FailedPreconditionError,
    HashTable,
    InvalidArgumentError,
    NotFoundError,
)

WORDS = Path("/usr/share/dict/american-english")


@pytest.fixture
def load(tmp_path):
    def load(data, *indexes, key=str, value=int, **options):
        (tmp_path / "v.txt").write_bytes(data)
        table = HashTable(key, value)
        try:
            table.initialize_from_text_file(tmp_path / "v.txt", *indexes, **options)
        except Exception:
            assert (table.is_initialized(), table.size()) == (False, 0)
            raise
        return {key: table[key] for key in table}

    return load


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (b"a\nb", {}),
        (b"a\r\nb\r\n", {}),
        (b"a\r\nb\r", {}),
        (b"\xef\xbb\xbfa\nb\n", {}),
        (b"a\nb\n\n\r\n\n", {}),
        (b"\xef\xbb\xbftitle\n\na\nb\n", {"skip_lines": 2}),
        (b"a\nb\n\n\xff\n", {"vocab_size": 2}),
        ("a\r\nb\r\n".encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_files_as_people_save_them(load, data, options):
    assert load(data, **options) == {"a": 0, "b": 1}


def test_only_a_newline_ends_a_line(load):
    tokens = ["\u2028", "a\x85b", " ", "\t", "\x0c", "a\rb", "\u00a0", "\ufeff", "\0"]
    assert load("\n".join(tokens).encode()) == {token: n for n, token in enumerate(tokens)}


def test_blank_lines_are_skipped_anywhere_when_no_line_number_is_used(load):
    data = "\na¦ +1 \n\r\nb¦-2¦x\n".encode()
    assert load(data, 0, 1, delimiter="¦") == {"a": 1, "b": -2}


def test_floats_and_bytes(load):
    data = b"\xff\t.5\nb\t1e99\nc\t-Infinity\n"
    expected = {b"\xff": 0.5, b"b": float("inf"), b"c": float("-inf")}
    assert load(data, 0, 1, key=bytes, value="float32") == expected


@pytest.mark.parametrize(
    ("data", "indexes", "options", "line", "cause"),
    [
        (b"a\n\nb\n", (), {}, 2, "blank"),
        (b"h\na\n\xe9\n", (), {"skip_lines": 1}, 3, "UTF-8"),
        ("a\nb\n".encode("utf-16"), (), {}, 1, "UTF-8"),
        (b"a\rb\r", (), {}, 1, "carriage returns"),
        (b"a\t1\n\nb,2\n", (0, 1), {}, 3, "delimiter="),
        (b"word\tid\na\t1\n", (0, 1), {}, 1, "skip_lines="),
        (b"a\t1\nb\t1_0\n", (0, 1), {}, 2, "'1_0', not an integer"),
        ("a\t١\n".encode(), (0, 1), {}, 1, "not an integer"),  # noqa: RUF001
        (b"a\t1\nb\t1,5\n", (0, 1), {"value": float}, 2, "not a number"),
        (b"a\t1\nb\t300\n", (0, 1), {"value": "uint8"}, 2, "300.*uint8"),
        (b"a\nb\n", (), {"value": "uint8", "offset": 255}, 2, "256.*uint8"),
    ],
)
def test_refusals_name_the_file_the_line_and_the_cause(load, data, indexes, options, line, cause):
    with pytest.raises(InvalidArgumentError, match=rf"line {line} of '.*v\.txt'.*{cause}"):
        load(data, *indexes, **options)


def test_a_repeated_word_names_both_lines(load):
    with pytest.raises(FailedPreconditionError, match=r"'a'.*line 2 of .*v\.txt.*line 4 of"):
        load(b"h\na\nb\na\n", skip_lines=1)


@pytest.mark.parametrize(
    "options",
    [{"delimiter": ", "}, {"key_index": -3}, {"key_index": LINE_NUMBER}, {"value": bool}],
)
def test_bad_arguments(load, options):
    with pytest.raises(InvalidArgumentError):
        load(b"a\n", **options)


def test_an_empty_file_is_taken_for_a_failed_export(load):
    with pytest.raises(InvalidArgumentError, match=r"v\.txt' has no entries"):
        load(b"\n")


def test_a_missing_file(tmp_path):
    with pytest.raises(NotFoundError, match=re.escape(str(tmp_path))):
        HashTable(str, int).initialize_from_text_file(tmp_path / "none")


@pytest.mark.skipif(not WORDS.exists(), reason="needs wamerican")
def test_every_word_maps_to_its_line_and_back_in_another_program():
    ids, words = HashTable(str, int, shared_name="ids"), HashTable(int, str, shared_name="words")
    ids.initialize_from_text_file(WORDS)
    words.initialize_from_text_file(WORDS, LINE_NUMBER, WHOLE_LINE)
    result = run_script(
        f"""
        lines = open("{WORDS}", encoding="utf-8").read().split("\\n")[:-1]
        ids = shmres.attach("ids").lookup(lines)
        assert ids.tolist() == list(range(len(lines)))
        assert shmres.attach("words").lookup(ids).tolist() == lines
        print(len(lines), sum(not line.isascii() for line in lines))
        """
    )
    assert result.stdout == "104334 256\n"
