import csv
import re
from pathlib import Path

import pytest
from support import run_script

import shmres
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
    def load(data, *indexes, key=str, value=int, name="v.txt", **options):
        (tmp_path / name).write_bytes(data)
        table = HashTable(key, value)
        try:
            table.initialize_from_text_file(tmp_path / name, *indexes, **options)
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
    assert load(data, 0, 1, delimiter="¦", maxsplit=-1) == {"a": 1, "b": -2}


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


QUOTED = b'"a",1\n"b ""c""",2\n'
UNQUOTED, AS_WRITTEN = {"a": 1, 'b "c"': 2}, {'"a"': 1, '"b ""c"""': 2}


@pytest.mark.parametrize(
    ("name", "quoting", "expected"),
    [
        ("v.csv", None, UNQUOTED),
        ("V.CSV", None, UNQUOTED),
        ("v.txt", None, AS_WRITTEN),
        ("v.txt", True, UNQUOTED),
        ("v.txt", csv.QUOTE_MINIMAL, UNQUOTED),
        ("v.csv", False, AS_WRITTEN),
        ("v.csv", csv.QUOTE_NONE, AS_WRITTEN),
    ],
)
def test_the_name_or_quoting_says_whether_quotes_count(load, name, quoting, expected):
    assert load(QUOTED, 0, 1, name=name, delimiter=",", quoting=quoting) == expected


def test_whole_lines_of_a_csv_keep_their_quotes_and_separators(load):
    assert load(b'"\n,\n \n', name="v.csv", delimiter=",") == {'"': 0, ",": 1, " ": 2}
    rows = load(b'"a\nb",1\r\n', WHOLE_LINE, 1, name="v.csv", delimiter=",")
    assert rows == {'"a\nb",1': 1}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_csv_row_may_hold_separators_and_span_lines(load, end):
    data = end.join(["title", '"a;b";x', f'"c{end}{end}d";x', '" ";', '"";""', ""]).encode()
    found = load(data, 0, LINE_NUMBER, name="v.csv", delimiter=";", skip_lines=1)
    assert found == {"a;b": 0, f"c{end}{end}d": 1, " ": 2}


@pytest.mark.parametrize(
    ("last", "cause"),
    [(b"c,x\n", "not an integer"), (b'"c,3\nd,4\n', "quoting=False"), (b'"c"d,3', "not CSV")],
)
def test_refusals_count_a_csvs_lines_as_an_editor_does(load, last, cause):
    with pytest.raises(InvalidArgumentError, match=f"line 5 of .*{cause}"):
        load(b'h\n"a\nb",1\n,\n' + last, 0, 1, name="v.csv", delimiter=",", skip_lines=1)


@pytest.mark.parametrize("name", ["v.txt", "v.csv"])
def test_rows_of_separators_and_spaces_are_blank(load, name):
    data = b",,\na,1\n , \t\n  \nb,2\n,\n"
    assert load(data, 0, 1, name=name, delimiter=",") == {"a": 1, "b": 2}
    with pytest.raises(InvalidArgumentError, match=r"line 1 of .* is blank"):
        load(data, 0, LINE_NUMBER, name=name, delimiter=",")


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("-3.", -3),
        (" 7.00 ", 7),
        ("9007199254740993.0", 2**53 + 1),
        ("1.20e+1", 12),
        ("1e5", 10**5),
    ],
)
def test_a_whole_number_is_an_integer_however_it_is_written(load, text, number):
    assert load(f"{text}\t{text}".encode(), 0, 1, key=int) == {number: number}


@pytest.mark.parametrize(
    "text", ["1.5", "1." + "0" * 500 + "1", "nan", "inf", "1e-9999999", "1e" + "9" * 30, "1e30"]
)
def test_other_numbers_are_not(load, text):
    with pytest.raises(InvalidArgumentError, match=r"not an integer|does not fit"):
        load(f"a\t{text}".encode(), 0, 1)


def test_an_id_that_a_spreadsheet_shortened_is_refused(load):
    with pytest.raises(InvalidArgumentError, match="rounded"):
        load(b"a\t1.23457E+11", 0, 1)


def test_a_repeated_word_names_both_lines(load):
    with pytest.raises(FailedPreconditionError, match=r"'a'.*line 2 of .*v\.txt.*line 4 of"):
        load(b"h\na\nb\na\n", skip_lines=1)


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ", "},
        {"key_index": -3},
        {"key_index": LINE_NUMBER},
        {"value": bool},
        {"quoting": "yes"},
        {"key_index": 0, "quoting": True, "delimiter": '"'},
    ],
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


@pytest.mark.parametrize("separator", [",", ";"])
def test_a_csv_is_not_silently_left_unsplit(load, separator):
    data = f"the{separator}10\r\nfox{separator}7".encode()
    with pytest.raises(InvalidArgumentError, match=f"pass delimiter='{separator}'"):
        load(data, 0, name="v.csv")
    assert list(load(data, 0, name="v.csv", delimiter="\t", vocab_size=1)) == [f"the{separator}10"]


@pytest.mark.parametrize(
    ("data", "tokens"),
    [
        (b"a,b\t1\nc,d\t2\n", ["a,b", "c,d"]),
        (b"a\n1,000\n", ["a", "1,000"]),
        (b'"a,b"\n"c,d"\n', ["a,b", "c,d"]),
        (b'"a\nb"\t1\n', ["a\nb"]),
    ],
)
def test_a_csv_of_tabs_or_of_one_column_needs_no_delimiter(load, data, tokens):
    assert load(data, 0, name="v.csv") == {token: n for n, token in enumerate(tokens)}


@pytest.mark.parametrize("data", [b'"a",1\n', b'"a\nb",1\n'])
def test_a_quoted_csv_is_not_taken_for_stray_quotes(load, data):
    with pytest.raises(InvalidArgumentError, match="check delimiter="):
        load(data, 0, name="v.csv")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_a_wide_encoding_must_be_named(load, encoding):
    data, options = 'h\r\n"a",1\r\n'.encode(encoding), {"delimiter": ",", "skip_lines": 1}
    with pytest.raises(InvalidArgumentError, match="give encoding="):
        load(data, 0, 1, name="v.csv", **options)
    assert load(data, 0, 1, name="v.csv", encoding=encoding, **options) == {"a": 1}


@pytest.mark.parametrize(("text", "end"), [("1,5", "decimals"), ("1.5", "not an integer")])
def test_a_number_is_not_taken_for_a_header(load, text, end):
    with pytest.raises(InvalidArgumentError, match=rf"{end} \["):
        load(f"a\t{text}".encode(), 0, 1)


@pytest.mark.parametrize(("name", "delimiter"), [("a.txt", " "), ("a.txt", ","), ("a.csv", ",")])
def test_a_last_column_is_not_cut_at_the_delimiter(tmp_path, name, delimiter):
    def read(**options):
        table = shmres.HashTable(str, str)
        table.initialize_from_text_file(path, 0, 1, delimiter=delimiter, **options)
        return table["c01"].replace(delimiter, " ")

    (path := tmp_path / name).write_text("c01 brown bird\nc02 otter \n".replace(" ", delimiter))
    with pytest.raises(shmres.InvalidArgumentError, match=r"line 1 .* has 3 columns.*maxsplit=1"):
        read()
    assert (read(maxsplit=1), read(maxsplit=-1)) == ("brown bird", "brown")


@pytest.mark.parametrize("cls", [shmres.HashTable, shmres.MutableHashTable])
def test_a_name_that_would_be_ignored_is_refused(cls):
    for options in ({}, {"use_node_name_sharing": True, "shared_name": "other"}):
        with pytest.raises(shmres.InvalidArgumentError, match=r"would be ignored.*shared_name="):
            cls(int, int, name="ids", **options)


@pytest.mark.parametrize("data", [b'a\n"\n,\n', b'a\t1\n"\t2\nb\t3\n', b'"a\t1\nb\t2\nc"\t3\n'])
def test_stray_quotes_in_a_csv_need_quoting_false(load, data):
    with pytest.raises(InvalidArgumentError, match="quoting=False"):
        load(data, 0, name="v.csv")
    tokens = [line.split("\t")[0] for line in data.decode().splitlines()]
    assert load(data, 0, name="v.csv", quoting=False) == dict(zip(tokens, range(3), strict=True))
