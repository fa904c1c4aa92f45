"""FCv1, CSV and Parquet: what is read, and why the rest is not."""

import decimal
import gzip

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbeam.checkpoints import TensorSpec
from fedbeam.checkpoints.table import varint
from fedbeam.errors import DataError
from fedbeam.formats import fcv1
from fedbeam.formats.tables import MAX_ROWS
from fedbeam.formats.update import UploadReader, read_tensors
from tests.support.analytics import CASES, as_parquet
from tests.support.fuzzing import assert_survives

SAMPLE = bytes.fromhex(
    "46437631 016111 0803 12030a0102 2208 0100000002000000"
    "01730d 0807 12030a0102 2204 02006869 00000000"
)
TABLE = {"word": ["café", "NA", "007"], "count": [1, -2, 3000], "seconds": [0.5, 1.125, 2.0]}
WANTED = {
    name: TensorSpec(name, np.dtype(dtype), (None,))
    for name, dtype in {"word": object, "count": "i4", "seconds": "f8"}.items()
}
CSV = "word,count,seconds\ncafé,1,0.5\nNA,-2,1.125\n007,3000,2\n"


def read(data, limit=1 << 26):
    update = UploadReader(0, limit, WANTED).open(data if isinstance(data, bytes) else data.encode())
    found = {name: update.tensor(name) for name in WANTED}
    assert [each.dtype for each in found.values()] == [spec.dtype for spec in WANTED.values()]
    return {n: t.tolist() for n, t in found.items()} | {"word": [w.decode() for w in found["word"]]}


def report(message):
    return b"FCv1\x01a" + varint(len(message)) + message + bytes(4)


def test_a_report_has_the_documented_bytes():
    assert fcv1.encode({"a": np.array([1, 2], "i4"), "s": ["hi", ""]}) == SAMPLE
    assert {n: t.tolist() for n, t in read_tensors(SAMPLE).items()} == {
        "a": [1, 2],
        "s": [b"hi", b""],
    }


@given(st.lists(st.binary() | st.integers(120, 17_000).map(bytes), max_size=20))
def test_strings_of_any_length_come_back(strings):
    assert read_tensors(fcv1.encode({"s": np.array(strings, object)}))["s"].tolist() == strings


def test_a_truncated_report_is_rejected_also_once_its_headers_are_known():
    reader = UploadReader()
    for size in range(4, len(SAMPLE) - 3):
        reader.open(SAMPLE)
        with pytest.raises(DataError, match="truncated"):
            reader.open(SAMPLE[:size])


def test_fields_that_only_look_like_the_usual_ones_are_read_in_full():
    usual, other = b"\x08\x03\x12\x03\x0a\x01\x01\x22\x04\1\0\0\0", b"\x22\x04\2\0\0\0"
    content_first = b"\x22\x10\0\0\x22" + b"\xff" * 13 + b"\x08\x03\x12\x03\x0a\x01\x04"

    found = [read_tensors(report(each))["a"] for each in (usual, usual + other, content_first)]

    assert [each[-1] for each in found] == [1, 2, -1]


def test_fields_may_come_in_any_order_and_unpacked():
    message = b"\x22\x08\x01\0\0\0\x02\0\0\0" + b"\x52\x01z\x2d1234" + b"\x12\x02\x08\x02\x08\x03"

    assert read_tensors(report(message))["a"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"\x08\x0a", "unknown dtype"),
        (b"\x08\x03\x12\x0c\x0a\x0a" + varint(2**64 - 1), "impossible shape"),
        (b"\x08\x07\x12\x07\x0a\x05" + varint(1 << 30), "does not fill"),
        (b"\x08\x07\x12\x03\x0a\x01\x02\x22\x14" + varint(1 << 63) * 2, "overrun"),
        (b"\x08\x07\x22\x40" + b"\x80" * 64, "overrun"),
    ],
)
def test_a_malformed_tensor_is_rejected(message, cause):
    with pytest.raises(DataError, match=cause):
        read_tensors(report(message))


SAVED = {
    "plain": CSV,
    "bom-and-crlf": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac": CSV.replace("\n", "\r"),
    "no-last-newline": CSV.strip(),
    "unicode-text": CSV.replace(",", "\t").encode("utf-16"),
    "semicolons": CSV.replace(",", ";"),
    "decimal-commas": CSV.replace(",", ";").replace(".", ","),
    "separator-line": "sep=;\n" + CSV.replace(",", ";"),
    "title": "My words\n\n" + CSV,
    "empty-rows-and-columns": CSV.replace("\n", ",,\n,,,,\n\n"),
    "capitals": CSV.replace("word,count", "Word,COUNT "),
    "padded": CSV.replace(",", ", "),
    "index-column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CSV.splitlines())),
    "whole-floats": CSV.replace("3000", "3000.0"),
    "gzipped": gzip.compress(CSV.encode()),
    "parquet": as_parquet(TABLE),
    "parquet-groups": as_parquet(TABLE, row_group_size=1, data_page_version="2.0"),
    "parquet-zstd": as_parquet(TABLE, compression="zstd", write_page_checksum=True),
    "parquet-category": as_parquet(TABLE | {"word": pa.array(TABLE["word"]).dictionary_encode()}),
    "parquet-floats": as_parquet(TABLE | {"count": [1.0, -2.0, 3000.0], "more": [[1], [], None]}),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_is_read_however_it_was_saved(name):
    assert read(SAVED[name]) == TABLE


def test_a_table_may_have_no_rows():
    empty = {name: [] for name in TABLE}

    assert read("word,count,seconds\n") == read(as_parquet(empty)) == empty


FAULTY = {
    "no-header": (CSV.partition("\n")[2], "a header that names word, count, seconds"),
    "missing": (CSV.replace("count", "total"), "count is missing"),
    "twice": (CSV.replace("seconds", "count"), "count appears twice"),
    "windows": (CSV.encode("cp1252"), "save it as CSV UTF-8"),
    "workbook": (b"PK\x03\x04" + bytes(50), "workbook"),
    "thousands": (CSV.replace("3000", '"3,000"'), "count on line 4 is not a whole number"),
    "dotted-thousands": (CSV.replace("3000", "3.000"), "count on line 4 is not a whole number"),
    "bare-comma": (CSV.replace("3000", "3,000"), "line 4 has 4 cells"),
    "ambiguous": ("word;count;seconds\ncafé;1;1.125\n", "seconds on line 2 is ambiguous"),
    "blank": (CSV.replace("3000", ""), "count on line 4 is empty"),
    "range": (CSV.replace("3000", str(2**31)), "beyond the range of int32"),
    "infinite": (CSV.replace("0.5", "1e999"), "seconds on line 2 is beyond the range of float64"),
    "short": (CSV[:-3], "line 4 has 2 cells"),
    "quote": (CSV.replace("NA", '"NA'), "misplaced quote"),
    "total": (CSV + "Total,2999,3.625\n", "line 5 is the total"),
    **{
        f"total-{label}": (CSV + f"{label},2999,3.625\n", "line 5 is the total")
        for label in ("", "Totals:", "SUM", "All", "Gesamtergebnis")
    },
    "total-of-one": ("word,count,seconds\nb,2,0.5\nTotal,2,0.5\n", "line 3 is the total"),
    "joined": (CSV + CSV, "line 5 repeats the header"),
    "rows": ("word,count,seconds" + "\n" * 4 * MAX_ROWS, "more than 1,048,576 rows"),
    "null": (as_parquet(TABLE | {"word": ["café", None, "b"]}), "word has missing values"),
    "fraction": (as_parquet(TABLE | {"count": [1, 2, 77.5]}), "count holds a number that does not"),
    "numbers": (as_parquet(TABLE | {"word": [7, 7, 77]}), "word holds int64; the plan needs text"),
    "cut": (as_parquet(TABLE)[:-9], "truncated"),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_table_names_the_cause_and_quotes_no_cell(name):
    data, cause = FAULTY[name]

    with pytest.raises(DataError, match=cause) as caught:
        read(data)

    assert not any(cell in str(caught.value) for cell in ("caf", "007", "77"))


def test_a_table_with_a_brace_where_safetensors_has_one_is_a_table():
    assert UploadReader(columns={}).open(b"key,sum\n{a},1\n").tensor("key").tolist() == [b"{a}"]


@pytest.mark.parametrize("last", ["total,2,1.0", "Allen,2,1.0", ",2,9.0", "Total,5,9.0"])
def test_a_last_row_that_only_resembles_a_total_counts(last):
    assert len(read(f"word,count,seconds\na,1,0.5\nb,1,0.5\n{last}\n")["word"]) == 3


def test_a_file_of_blanks_has_no_header():
    with pytest.raises(DataError, match="CSV with a header"):
        UploadReader(columns={}).open(b" \n")


def test_the_largest_float32_is_read_as_it_is_printed():
    reader = UploadReader(columns={"x": TensorSpec("x", np.dtype("f4"), (None,))})

    assert reader.open(b"x\n3.4028235e+38\n").tensor("x") == np.finfo("f4").max


def test_a_footer_that_would_abort_pyarrow_is_rejected():
    with pytest.raises(DataError, match="damaged"):
        UploadReader(columns={}).open((CASES.parent / "bad-histogram.parquet").read_bytes())


@pytest.mark.parametrize("dictionary", [True, False])
def test_a_small_parquet_file_cannot_expand_past_the_limit(dictionary):
    table = {"word": ["x" * 50_000] * 200, "count": [1] * 200, "seconds": [1.0] * 200}
    data = as_parquet(table, use_dictionary=dictionary, compression="zstd", write_statistics=False)

    with pytest.raises(DataError, match="expand past 1,048,576 bytes"):
        read(data, limit=1 << 20)


@pytest.mark.parametrize("width", [1 << 16, 1 << 22])
def test_wide_nulls_cannot_expand_past_the_limit(width):
    word = pa.chunked_array([pa.nulls(4, pa.binary(width))] * 10_000)  # Up to 168 GB in memory.
    table = {"word": word, "count": np.ones(len(word), int), "seconds": np.ones(len(word))}

    with pytest.raises(DataError, match="expand past 1,048,576 bytes"):
        read(as_parquet(table), limit=1 << 20)


def test_a_nested_column_is_not_read_for_a_name_with_a_dot():
    reader = UploadReader(0, 1 << 16, {"a.b": TensorSpec("a.b", np.dtype("i8"), (None,))})

    update = reader.open(as_parquet({"a": [{"b": {"c": [1] * 100_000}}], "a.b": [7]}))

    assert update.tensor("a.b").tolist() == [7]


def test_parquet_decimals_become_the_floats_that_their_digits_give_in_csv():
    digits = [f"{n / 100:.2f}" for n in range(-500, 5000, 7)]
    table = {"word": digits, "count": [1] * len(digits), "seconds": [*map(decimal.Decimal, digits)]}

    assert read(as_parquet(table))["seconds"] == list(map(float, digits))


def test_a_parquet_number_too_large_for_float32_does_not_become_infinity():
    reader = UploadReader(0, 1 << 20, {"key": TensorSpec("key", np.dtype("f4"), (None,))})

    assert reader.open(as_parquet({"key": [np.inf, 2]})).tensor("key").tolist() == [np.inf, 2]
    with pytest.raises(DataError, match="key holds a number that does not fit float32"):
        reader.open(as_parquet({"key": [1e300]}))


@pytest.mark.slow
def test_a_short_seeded_fuzz_finds_only_rejections(tmp_path):
    assert_survives("tests.analytics.fuzz", 20_000, tmp_path)
