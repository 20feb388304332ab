import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrnn.runners._data.spreadsheet import Sheet, read_sheet

KNOWN = ["name", "seqLength", "median_ms"]
CLEAN = "name,seqLength,median_ms\nλ,8,1.5\nb,16,\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "sheet.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_sheet(path, KNOWN)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("1.5", '"1,5"'),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n,,,\n  \n"),
        CLEAN.replace("16,", "16.0"),
        CLEAN.replace("name,seqLength,median_ms", '"NAME",Seq Length ,median (ms)'),
        "Times by name, March\n\n" + CLEAN + "# the end\n",
        CLEAN + CLEAN.splitlines()[0],
        ",name,seqLength,median_ms\n0,λ,8,1.5\n1,b,16,\n",
    ],
)
def test_a_saved_sheet_reads_like_the_clean_one(read, content):
    sheet = read(content)
    (_, first), (_, second) = sheet.rows
    assert sheet.columns == KNOWN
    assert (first["name"], sheet.number(first["median_ms"])) == ("λ", 1.5)
    assert (second["name"], sheet.whole_number(second["seqLength"]), second["median_ms"]) == ("b", 16, "")


def test_rows_know_their_lines_and_unknown_columns_stay(read):
    sheet = read('Title\n\nname,Mine\n"a\nb",1\n\nc,2\n')
    assert sheet.rows == [(4, {"name": "a\nb", "Mine": "1"}), (7, {"name": "c", "Mine": "2"})]


@pytest.mark.parametrize("content", ["MEDIAN_MS\n1,5\n2\n", "Title\nmedian_ms;\n1,5;\n2;", 'median_ms,\n"1,5",\n2,\n'])
def test_one_column(read, content):
    sheet = read(content)
    assert [sheet.number(row["median_ms"]) for _, row in sheet.rows] == [1.5, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: the file is empty"),
        ("\na,b\n1,2\n", "line 2: expected a header with columns such as name"),
        ("name,NAME\n", "line 1: the column 'name' appears twice"),
        (CLEAN + "c,1,2,5\n", "line 4: '5' is in a column that has no name"),
        (CLEAN + '"c,1,2\nd,1,2\n', "line 4: a quoted text is not closed"),
        (CLEAN + "c,1", "line 4: the file ends in the middle of a row"),
        ("a,4,2.5\n" + CLEAN, "line 1: values above the header"),
        (CLEAN.replace("λ", "é").encode("cp1252"), "line 2: the text is not UTF-8"),
        pytest.param(CLEAN + "c" * 100_001, "line 4: longer than the limit of 100,000 characters", id="long"),
        (b"PK\x03\x04\xff", "line 1: this is a workbook"),
    ],
)
def test_an_unreadable_file_names_its_line_and_the_cause(read, content, message):
    with pytest.raises(ValueError, match=f"sheet.csv, {message}"):
        read(content)


def beside(other, separator=","):
    return Sheet(["x"], [(2, {"x": other})], separator)


@pytest.mark.parametrize(
    ("text", "other", "value"),
    [
        ("1.024", "2.5", 1.024),
        ("1,024", "2,5", 1.024),
        ("1.234,5", "", 1234.5),
        ("1,234.5", "", 1234.5),
        ("1\u00a0234,5", "", 1234.5),
        ("1,234,567", "", 1234567),
        ("-1,5E-03", "", -0.0015),
    ],
)
def test_numbers(text, other, value):
    assert beside(other).number(text) == value


@pytest.mark.parametrize(
    ("text", "other", "cause"),
    [
        ("1,024", "2.5", "could be 1024 or 1.024"),
        ("1.024", "2,5", "could be 1024 or 1.024"),
        ("12.345.678", "", "thousands separator"),
        ("128 256", "", "could be 128256 or several numbers"),
        ("1e999", "", "too large"),
        *((text, "", "not a number") for text in ["nan", "inf", "1_0", "#VALUE!", "3 ms", ""]),
    ],
)
def test_doubtful_numbers_are_refused(text, other, cause):
    with pytest.raises(ValueError, match=cause):
        beside(other).number(text)


def test_whole_numbers():
    sheet = beside("", ";")
    assert [sheet.whole_number(text) for text in ["1.024", "1,024", "12,0", str(2**62 + 1)]] == [
        1024,
        1024,
        12,
        2**62 + 1,
    ]
    for text, cause in ("1.000", "could be 1000 or 1;"), ("1,5", "not a whole number"):
        with pytest.raises(ValueError, match=cause):
            sheet.whole_number(text)


@given(
    st.lists(st.tuples(st.text('ab,;"\t\n λ').map(str.strip), st.floats(allow_nan=False, allow_infinity=False))),
    st.sampled_from([(",", "."), (";", ","), ("\t", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_rows_come_back(tmp_path_factory, rows, marks, encoding):
    separator, point = marks
    text = io.StringIO()
    cells = [(name, repr(value).replace(".", point)) for name, value in rows]
    csv.writer(text, delimiter=separator).writerows([("name", "median_ms"), *cells])
    path = tmp_path_factory.mktemp("sheet") / "sheet.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    sheet = read_sheet(path, KNOWN)
    assert [(row["name"], sheet.number(row["median_ms"])) for _, row in sheet.rows] == rows


@pytest.mark.parametrize("text", ["128 256", "128,256", "128.256", "128\u00a0256", "64 128 256", "64,128,256", "8 16"])
def test_several_numbers_are_never_one(text):
    with pytest.raises(ValueError, match=repr(text).replace("\\", "\\\\")):
        beside("").whole_number(text)


def test_thousands_that_can_be_nothing_else():
    assert [beside("").whole_number(text) for text in ("4 096", "2,048", "16'384")] == [4096, 2048, 16384]
    assert beside("", ";").whole_number("16.384") == beside("").whole_number("16,384", is_typed=False) == 16384


def test_a_stream_without_end_is_refused():
    with pytest.raises(ValueError, match="/dev/zero is larger than 16 MiB"):
        read_sheet(Path("/dev/zero"), KNOWN)


@pytest.mark.parametrize("text", ["128\u00a0256", "128\u202f256"])
def test_a_no_break_space_groups_thousands_only_beside_decimal_commas(text):
    assert beside("2,5").whole_number(text, is_typed=False) == beside("2,5").number(text) == 128256
    with pytest.raises(ValueError, match="could be 128256 or several numbers"):
        beside("2.5").whole_number(text, is_typed=False)
    with pytest.raises(ValueError, match="could be 128256 or several numbers"):
        beside("2.5").number(text)
