"""An ordinary table gives the clean one's arrays, and an ambiguous or faulty one names the cause."""

import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crossckpt
from crossckpt.train.sources import read_data

X = [[5.1, -3.5, 1400.25], [4.9, 3.0, 0.002], [6.0, 2.25, 12.0], [0.5, 1.0, 7.0]]
Y = [0, 2, 1, 0]
HEADER = "sepal length,width,mass,Plant Kind\n"
BODY = "5.1,-3.5,1400.25,0\n4.9,3.0,2e-3,2\n6,2.25,12,1\n0.5,1,7,0\n"
CLEAN = HEADER + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read(tmp_path, content, **options):
    path = tmp_path / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_data(path, **{"label": "Plant Kind", **options})


def each_line(text, template):
    return "".join(template.format(line, number=number) + "\n" for number, line in enumerate(text.splitlines()))


ORDINARY = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "quoted decimal commas": each_line(GERMAN.replace(";", '","'), '"{}"'),
    "grouped thousands": GERMAN.replace("1400", "1.400"),
    "quoted thousands": CLEAN.replace("1400.25", '"1,400.25"'),
    "a typeset minus": CLEAN.replace("-3", "\u22123"),
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.replace("mass", "Größe").encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "a title": "Plants, spring 2024\nRows,4\n\n" + CLEAN,
    "a padded title": "Plants;;;\n;;;\n" + GERMAN,
    "excel's hint": "sep=;\n" + GERMAN,
    "another spelling": CLEAN.replace("Plant Kind", " PLANT_KIND "),
    "spaces": CLEAN.replace(",", " , "),
    "a trailing delimiter": each_line(CLEAN, "{},"),
    "an empty first column": each_line(CLEAN, ",{}"),
    "pandas' index": "," + HEADER + each_line(BODY, "{number},{}"),
    "savetxt's header": "# " + CLEAN,
    "comments": "# from the field\n" + CLEAN + "# 4 rows\n",
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("label", ["Plant Kind", -1])
@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_table_gives_the_clean_result(tmp_path, name, label):
    data = read(tmp_path, ORDINARY[name], label=label)
    assert (data.arrays["x"].tolist(), data.arrays["y"].tolist(), data.findings) == (X, Y, ())


@pytest.mark.parametrize("content", [BODY, "Plants\n" + BODY, BODY.replace(",", "   "), "0,1,2,3\n" + BODY])
def test_without_names_a_column_has_its_number(tmp_path, content):
    data = read(tmp_path, content, label=3)
    assert (data.arrays["x"].tolist(), data.arrays["y"].tolist()) == (X, Y)


def test_joined_files_repeat_their_header(tmp_path):
    assert read(tmp_path, CLEAN + "\ufeff" + CLEAN).arrays["y"].tolist() == Y + Y


def test_class_names_are_sorted_and_reported_unless_their_order_is_given(tmp_path):
    content = "kind,a\nrose,1\nIris,2\n ROSE,3\nlily,4\n"
    data = read(tmp_path, content, label="kind")
    assert data.arrays["y"].tolist() == [2, 0, 2, 1]
    assert "0 is 'Iris', 1 is 'lily', 2 is 'rose'" in data.findings[0].detail
    data = read(tmp_path, content, label="kind", classes="rose, daisy, lily, iris")
    assert (data.arrays["y"].tolist(), data.findings) == ([0, 3, 0, 2], ())


def test_several_label_columns_and_an_ignored_one(tmp_path):
    data = read(tmp_path, "id,a,b,c\nA1,1,2.5,3\nB2,4,5,6\n", label=["c", "b"], ignore_column="id")
    assert (data.arrays["x"].tolist(), data.arrays["y"].tolist()) == ([[1], [4]], [[3, 2.5], [6, 5]])


@pytest.mark.parametrize(("decimal", "value"), [("point", 1.234), ("comma", 1234)])
def test_an_ambiguous_number_needs_the_flag(tmp_path, decimal, value):
    with pytest.raises(crossckpt.UnreadableError, match=r"line 2, column 'a'.*'1.234'.*--decimal"):
        read(tmp_path, "a;y\n1.234;0\n7;1\n", label="y")
    assert read(tmp_path, "a;y\n1.234;0\n7;1\n", label="y", decimal=decimal).arrays["x"][0, 0] == value


@pytest.mark.parametrize(
    ("content", "label", "message"),
    [
        (CLEAN.replace("2.25", ""), -1, "line 4, column 'width'.*an empty cell"),
        (CLEAN.replace("2.25", "nan"), -1, "line 4.*finite number"),
        (CLEAN.replace("2.25", "1e99"), -1, "line 4.*finite number"),
        (CLEAN.replace("2.25", "2_25"), -1, "line 4.*'2_25'"),
        (CLEAN.replace("2.25", "2,25"), -1, "line 4: expected 4 cells, found 5. Decimal commas"),
        (CLEAN.replace(",2.25", ""), -1, "line 4: expected 4 cells, found 3"),
        (CLEAN.replace("12,1", "12,n/a"), -1, "line 4, column 'Plant Kind'"),
        (CLEAN.replace("4.9", "#N/A"), -1, "line 3"),
        (GERMAN.replace("2,25", "2.25"), -1, "line 4.*decimal mark"),
        (BODY.replace("5.1", "NA"), -1, "line 1, column 0"),
        (BODY.replace("5.1", ""), -1, "line 1, column 0"),
        (BODY, "kind", "no header"),
        (CLEAN, None, "--label.*'Plant Kind'"),
        (CLEAN, 4, "0 to 3"),
        ("a,y,Y \n1,2,3\n", "_y", r"columns \[1, 2\]"),
        ("a,y\n1,cat\n2,\n", "y", "line 3.*expected a class"),
        (HEADER, -1, "found none"),
        (b"", -1, "an empty file"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\r", -1, "starts with"),
    ],
)
def test_a_fault_is_placed(tmp_path, content, label, message):
    with pytest.raises(crossckpt.CrossckptError, match=message):
        read(tmp_path, content, label=label)


@given(
    st.lists(st.lists(st.floats(-1e6, 1e6), min_size=3, max_size=3), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ","), ("\t", "."), ("|", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["", "Results\n\n"]),
)
def test_any_numbers_come_back(tmp_path_factory, rows, marks, encoding, title):
    delimiter, mark = marks
    lines = [["a", "b", "y"], ["0.5", "1", "2"], *([repr(value) for value in row] for row in rows)]
    text = title + "\n".join(delimiter.join(cell.replace(".", mark) for cell in line) for line in lines)
    data = read(tmp_path_factory.mktemp("table"), text.encode(encoding), label="y")
    assert np.column_stack([data.arrays["x"], data.arrays["y"]])[1:].tolist() == rows
