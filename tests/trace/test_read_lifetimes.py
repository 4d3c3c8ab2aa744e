import gzip

import pytest

from cupool._util.errors import InputError
from cupool._util.text import guard_formula, unguard_formula
from cupool.trace import _model
from cupool.trace._readers import _source
from cupool.trace._readers._read import read

FILE = "id,lower,upper,size\nb1,0,3,4\nCafé,3,9,4096\n007,2,2,0\n"


def load(tmp_path, content):
    (tmp_path / "in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read(tmp_path / "in.csv")


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        FILE.encode("utf-8-sig"),
        FILE.encode("cp1252"),
        "My model\r\n\r\n SIZE (bytes);Upper;Lower;ID\r\n4;3;0;b1\r\n;;;\r\n4 096;9,0;3;Café\r\n0;2;2;007",
    ],
)
def test_lifetimes_read_the_same_however_they_were_saved(tmp_path, content):
    found = load(tmp_path, content)
    assert list(found.ids) == ["b1", "Café", "007"]
    assert (found.lower.tolist(), found.upper.tolist(), found.size.tolist()) == ([0, 3, 2], [3, 9, 2], [4, 4096, 0])
    assert (found.alignment, found.offset, found.extra) == (None, None, {})


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", ["é", "€5", "größe", "\u2019a"])
def test_one_letter_is_enough_to_tell_the_encoding(tmp_path, encoding, name):
    for end in ("", "\n", "\r\n", "\n" + "\0" * 4096):
        assert list(load(tmp_path, f"lower,upper,size,id\n0,1,2,{name}{end}".encode(encoding)).ids) == [name]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("piece", [4096, 4097, 4098])
def test_the_encoding_may_show_only_late_in_a_long_file(tmp_path, monkeypatch, encoding, piece):
    monkeypatch.setattr(_source, "PIECE_BYTES", piece)
    letters = "éèü" if encoding == "cp1252" else "模型😀"
    ids = [str(number) for number in range(1000)] + [f"{letters * 5}{number}" for number in range(500)]
    text = "id,lower,upper,size\n" + "".join(f"{name},0,1,2\n" for name in ids)
    assert list(load(tmp_path, gzip.compress(text.encode(encoding))).ids) == ids


@pytest.mark.parametrize(
    "title", ["Отчёт".encode("cp1251"), "メモリ、使用量".encode("shift_jis"), b"\x81\x8d", b"\xe9 \xc3\xa9"]
)
def test_text_in_any_other_encoding_does_not_hide_the_numbers(tmp_path, title):
    assert load(tmp_path, title + b"\nid,lower,upper,size\n" + title + b",0,1,2\n").size.tolist() == [2]


def test_optional_and_unknown_columns(tmp_path):
    found = load(tmp_path, "id,lower,upper,size,alignment,offset,Note\n'=a,0,1,2,,0,x\nb,0,1,2,64,64\n")
    assert (list(found.ids), found.extra) == (["=a", "b"], {"Note": ["x", ""]})
    assert (found.alignment.tolist(), found.offset.tolist()) == ([1, 64], [0, 64])


def test_a_row_of_totals_is_no_buffer(tmp_path):
    found = load(tmp_path, FILE + "Total,5,14,4100\n")
    assert (len(found), len(found.ids)) == (3, 3)
    assert "line 5: this row sums the others" in found.warnings[0]
    assert len(load(tmp_path, FILE + "total,0,1,4100\n")) == 4


@pytest.mark.parametrize("name", ["id", "buffer", "Buffer_ID"])
@pytest.mark.parametrize("lower", ["lower", "begin", "start"])
@pytest.mark.parametrize(("upper", "uppers"), [("upper", [5, 9]), ("end", [6, 10])])
def test_minimallocs_other_names_and_its_inclusive_end(tmp_path, name, lower, upper, uppers):
    found = load(tmp_path, f"size,{upper},{name},{lower}\n4,5,a,0\n8,9,b,5\n")
    assert (list(found.ids), found.lower.tolist(), found.upper.tolist(), found.extra) == (
        ["a", "b"],
        [0, 5],
        uppers,
        {},
    )


def test_the_usual_names_come_first(tmp_path):
    found = load(tmp_path, "start,end,id,lower,upper,size\n7,8,a,0,5,4\n")
    assert (found.upper.tolist(), found.extra) == ([5], {"start": ["7"], "end": ["8"]})


def test_no_buffers(tmp_path):
    assert len(load(tmp_path, "id,lower,upper,size\n")) == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILE + "\nb1,0,1,1\n", "line 6: id 'b1' is a duplicate of the one on line 2"),
        (FILE + ",0,1,1\n", "line 5: id is empty"),
        (FILE + "x,5,4,1\n", "line 5: upper '4' is before lower '5'"),
        (FILE + "x,0,1,-1\n", "line 5: size '-1' is negative"),
        (FILE + f"x,0,1,{2**63}\n", "line 5: size .* overflows"),
        (FILE + f"x,0,1,{2**61}\ny,0,1,{2**62}\n", "line 6: size .* overflows: it takes the sum"),
        (FILE + "x,0.5,1,1\n", "line 5: lower '0.5' is not a whole number"),
        ("id,begin,start,end,size\n", "line 1: the columns begin and start mean the same"),
        ("buffer,start,end,size\nx,5,3,1\n", "line 2: end '3' is before start '5'"),
        (f"buffer,start,end,size\nx,5,{2**63 - 1},1\n", "line 2: end .* overflows"),
        ((FILE + "x,0,1,25").encode("utf-16")[:-1], "line 5: size .* is not a whole number"),
        (FILE + "x,0,1", "line 5: size is empty"),
        ("id,lower,upper,size,alignment\nx,0,1,1,0\n", "line 2: alignment '0' is not positive"),
        (gzip.compress(FILE.encode(), mtime=0)[:-9], "cut off"),
    ],
)
def test_bad_lifetimes(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


def test_too_many_buffers(tmp_path, monkeypatch):
    monkeypatch.setattr(_model, "MAX_BUFFERS", 2)
    with pytest.raises(InputError, match="line 4: there are more buffers than the limit of 2"):
        load(tmp_path, FILE)


@pytest.mark.parametrize("text", ["=1+1", "'=1", "@x", "-1", "'a", "a=b", ""])
def test_formulas_are_guarded_and_come_back(text):
    assert not guard_formula(text).startswith(("=", "+", "-", "@"))
    assert unguard_formula(guard_formula(text)) == text


@pytest.mark.parametrize(("cell", "text"), [(b" b\t", "b"), ("é".encode(), "é"), (b'"b\nc"', "b\nc"), (b"'=b", "=b")])
def test_an_odd_id_leaves_its_neighbours_alone(tmp_path, cell, text):
    content = "lower,upper,size,id\n0,1,1,ü\n0,1,1,".encode() + cell + b"\n0,1,1,'z"
    assert list(load(tmp_path, content).ids) == ["ü", text, "'z"]
