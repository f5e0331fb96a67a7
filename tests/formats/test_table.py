import numpy as np
import pandas as pd
import pytest

from keras_bigdata import DataError
from keras_bigdata.formats.csv import read_table
from tests.formats.numpy_helpers import container_of

PLAIN = "file,class,weight\na.npy,cat,0.5\nb.npy,dög,1234.25\nc.npy,cat,-2.75\n"
EXPECTED = {
    "file": ["a.npy", "b.npy", "c.npy"],
    "class": ["cat", "dög", "cat"],
    "weight": [0.5, 1234.25, -2.75],
}
GERMAN = "file;class;weight\na.npy;cat;0,5\nb.npy;dög;1.234,25\nc.npy;cat;-2,75\n"


@pytest.fixture
def write(tmp_path):
    def save(content):
        (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "labels.csv"

    return save


SPELLINGS = {
    "plain": PLAIN,
    "bom and crlf": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac lines": PLAIN.replace("\n", "\r"),
    "windows code page": PLAIN.encode("cp1252"),
    "unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a bom": PLAIN.encode("utf-16-le"),
    "a mark before the header": ("#" + PLAIN).encode("utf-8-sig"),
    "a mark before the header, on windows": ("#" + PLAIN).encode("cp1252"),
    "utf-32": PLAIN.encode("utf-32"),
    "a line that looks like an encoding's name": "# coding: cp1252\n" + PLAIN,
    "semicolons and decimal commas": GERMAN,
    "stated separator": "sep=;\n" + GERMAN,
    "decomposed accents": PLAIN.replace("ö", "o\u0308"),
    "pipes": PLAIN.replace(",", "|"),
    "quoted decimal commas": PLAIN.replace("0.5", '"0,5"')
    .replace("1234.25", '"1 234,25"')
    .replace("-2.75", '"-2,75"'),
    "thousands": PLAIN.replace("1234.25", '"1,234.25"'),
    "accounts": PLAIN.replace("-2.75", "(2.75)").replace("0.5", "\uff10.5"),
    "letter case and spaces": PLAIN.replace("file,class,weight", " FILE , Class,WEIGHT ").replace(
        ",c", ", c"
    ),
    "blank rows": "\n" + PLAIN.replace("\n", "\n,,\n\n"),
    "title": "Labels, checked by Ana\n\n" + PLAIN,
    "padded title": "Labels;;\n;;\nExported;Monday;\n" + GERMAN,
    "title as wide as the table": "Study,pets,final\n" + PLAIN,
    "comments": "# made by a script\n" + PLAIN + "# end\n",
    "padding columns": "".join(f",{line},,\n" for line in PLAIN.splitlines()),
    "repeated header": PLAIN.replace("c.npy", "file,class,weight\nc.npy"),
    "written by pandas": pd.DataFrame(EXPECTED).to_csv(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_columns(write, spelling):
    read = read_table(write(SPELLINGS[spelling]))
    assert {name: read.column(name).tolist() for name in EXPECTED} == EXPECTED


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("v\n1\n-20\n", np.array([1, -20])),
        ("v\n1,5\n2\n", np.array([1.5, 2])),
        ("My values\n\nv\n1e-3\nNaN\n", np.array([0.001, np.nan])),
        ("v\nё\nк\n", np.array(["ё", "к"])),
        ("v\nÅöñöØç\nçäñè\n".encode("cp1252"), np.array(["ÅöñöØç", "çäñè"])),
        ("v\nTRUE\nfalse\n", np.array([True, False])),
        ("v\n1\nA\n2\n", np.array(["1", "A", "2"])),
        ("v\nNone\nMild\n", np.array(["None", "Mild"])),
        ("v\n12345678901234567890123\n", np.array(["12345678901234567890123"])),
        ("v,w\n1.234,a\n", np.array([1.234])),
        ("v;w\n1,234;0,5\n", np.array([1.234])),
        ("v;w\n1.234;0,5\n", np.array([1234])),
        ('n,v\n1,"a;b"\n2,"two\nlines"\n', np.array(["a;b", "two\nlines"])),
        ("n,v\n1,a;b;c\n2,d;e;f\n", np.array(["a;b;c", "d;e;f"])),
        ("n,v\n1,tench\n2,file\n3,label\n", np.array(["tench", "file", "label"])),
        ("v,w\ntench,a\nfile,b\nlabel,c\n", np.array(["tench", "file", "label"])),
        ("v\ntench\nfile\nlabel\n", np.array(["tench", "file", "label"])),
        ("Exported,Monday\nn,v\n1,5\n", np.array([5])),
        (",v\n0,7\n1,8\n", np.array([7, 8])),
        ("v,w\nfile,noun\nrun,verb\n", np.array(["file", "run"])),
        ("v\nlabel\ntench\n", np.array(["label", "tench"])),
        ("f,v\na,1\nF,V\nb,2\n", np.array([1, 2])),
        ("f,v,\na,1,check this\nb,2,\n", np.array([1, 2])),
        ("v\n1-\n2\n", np.array(["1-", "2"])),
        ('v,w\n"1,234",0.5\n', np.array([1234])),
    ],
)
def test_types_of_columns(write, content, expected):
    found = container_of(write(content))["V"].shard().values
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a.npy,1\nb.npy,2\n", "no row of column names"),
        ("f,w\na,1\n", "no column 'v'.*'f', 'w'"),
        ("v,v\n1,2\n", "2 columns named 'v'"),
        ("f,v\n\na,1\nb,\n", "line 4 has no 'v'"),
        ("f,v\na,1\nb,#N/A\n", "line 3: v is '#N/A' among numbers"),
        ("v\n0.5\n1.5\nabout 2\n", "line 4: v is 'about 2' among numbers"),
        ("f;v\na;1,234\nb;2\n", "line 2: v is '1,234'.*decimal mark or a thousands separator"),
        ("f;v\na;0.5\nb;2,5\n", "line 3: v is '2,5'.*line 2 has '0.5'"),
        ("f,v\na,1\nb,2\nc,2,5\n", "line 4 has 3 cells"),
        ("f,v\na,1,5\nb,2,5\nc,3,5\n", "line 2 has 3 cells"),
        ("f,v,\na,1,5\nb,2,5\n", "line 2 has 3 cells"),
        ('v,pair\n1.234,"1,2"\n', "line 2: v is '1.234'.*thousands separator"),
        ("v;version\n1,234;1.5\n", "line 2: v is '1,234'.*thousands separator"),
        ("f,v\na,1\nv,f\n2,b\n", "line 3 repeats the header.*another order"),
        ("cat\ndog\ncat\n", "line 3: 'cat' is also the column's name"),
        ('f,v\na,1\n"b,2\nc,3\n', "after line 2.*quote"),
        ("f,v\na,1\nb,2\nTotal,3\n", "line 4 is a row of totals"),
        (b"PK\x03\x04\x14\x00", "Export the sheet as CSV"),
        (b"\x93NUMPY\x01\x00v\x00", "binary data"),
        ("f,v\na,小\nb,成\nc,小\n".encode("shift_jis"), "Save it as CSV in UTF-8"),
        ("v\ncafé\n".encode("utf-8-sig") + b"\xe9", "Save it as CSV in UTF-8"),
    ],
)
def test_ambiguous_tables_name_the_cause(write, content, cause):
    with pytest.raises(DataError, match=rf"labels\.csv.*{cause}"):
        read_table(write(content)).column("v")


def test_file_names_stay_text_and_rows_are_whole_numbers(write):
    read = read_table(write('File Name,row,part\n007,"1,234",0.5\n="08",7.0,1\n'))
    assert read.column(read.file_column()).tolist() == ["007", "08"]
    assert read.integers("row").tolist() == [1234, 7]
    with pytest.raises(DataError, match=r"line 2: part is '0\.5'"):
        read.integers("part")


def test_a_series_that_pandas_wrote_without_a_name(write):
    assert read_table(write(pd.Series([5, 6]).to_csv())).column("0").tolist() == [5, 6]


@pytest.mark.parametrize("content", ["file,class\na,cat\nb,dog\n", "id,kind\n1,cat\n2,dog\n"])
def test_a_label_is_not_taken_for_a_column(write, content):
    assert "cat" not in container_of(write(content))


def test_a_real_label_file_equals_pandas(public_files):
    path = public_files / "raccoon_labels.csv"
    for name, column in pd.read_csv(path).items():
        assert read_table(path).column(name).tolist() == column.tolist()
