"""RMM logs, as RMM writes them and as they come back from a spreadsheet."""

import codecs
import csv
import gzip
import io
import json
import os
import pickle
import random
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cupool._util.errors import InputError
from cupool.trace import _model, _native
from cupool.trace._readers import _columns, _source, _table
from cupool.trace._readers._log import EVENT
from cupool.trace._readers._read import open_log, read, read_trace
from cupool.trace._report._summarise import summarise

HEADER = "Thread,Time,Action,Pointer,Size,Stream\n"
LOG = HEADER + (
    "7,10:00:00.000001,allocate,0x7f00,1000,0\n"
    "8,10:00:00.000002,allocate,0x7f10,2048000,0x2\n"
    "7,10:00:00.000003,allocate,(nil),0,0\n"
    "7,10:00:00.000004,allocate failure,(nil),18446744073709551615,0x0\n"
    "8,10:00:00.000005,free,0x7f00,1000,0x2\n"
    "7,10:00:00.000006,free,(nil),0,0\n"
    "7,10:00:00.500001,allocate,0x7f00,500,0\n"
)
EVENTS = [(True, 0, 1000, 0), (True, 1, 2048000, 1), (False, 0, 1000, 1), (True, 2, 500, 0)]


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def events(trace):
    return list(
        zip(*(each.tolist() for each in (trace.is_allocation, trace.block, trace.size, trace.stream)), strict=True)
    )


def rows(*events):
    return HEADER + "".join(f"1,0,{action},{pointer:#x},{size},0\n" for action, pointer, size in events)


def each_line(change):
    return "".join(change(line) + "\n" for line in LOG.splitlines())


def test_the_event_layout_matches_c():
    assert EVENT.itemsize == _native.ffi.sizeof("trace_event")
    assert all(EVENT.fields[name][1] == _native.ffi.offsetof("trace_event", name) for name in EVENT.names)


SAVED = {
    "as written": LOG,
    "gzip": gzip.compress(LOG.encode()),
    "gzip members": gzip.compress(LOG[:70].encode()) + gzip.compress(LOG[70:].encode()) + bytes(9),
    "semicolons": LOG.replace(",", ";").replace(".", ","),
    "tabs": LOG.replace(",", "\t"),
    "bars": LOG.replace(",", "|"),
    "byte-order mark": codecs.BOM_UTF8 + LOG.encode(),
    "utf-16": LOG.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": LOG.encode("utf-16-be"),
    "crlf": LOG.replace("\n", "\r\n"),
    "cr": LOG.replace("\n", "\r"),
    "doubled cr": LOG.replace("\n", "\r\r\n"),
    "upper case": LOG.upper(),
    "column order": each_line(lambda line: ",".join(reversed(line.split(",")))),
    "quoted": each_line(lambda line: ",".join(f'"{cell}"' for cell in line.split(","))),
    "padded": LOG.replace(",", " , "),
    "blank rows": LOG.replace("\n8", "\n\n,,,,,\n  \n8"),
    "title": "sep=,\nJob 12, café,,\n\n".encode("cp1252") + LOG.encode(),
    "trailing separators": HEADER + LOG[len(HEADER) :].replace("\n", ",,\n"),
    "no last line end": LOG.rstrip(),
    "header repeated": LOG.replace("\n8,10:00:00.000005", "\n" + HEADER + "8,10:00:00.000005"),
    "someone else's host and stack": each_line(lambda line: line + ",node7,main").replace(
        "node7,main", "Host,Stack", 1
    ),
    "thousands": LOG.replace("2048000", '"2,048,000"').replace(",1000,", ',"1,000",'),
    "floats": LOG.replace(",500,", ",500.0,").replace("2048000", "2.048000E+06"),
    "note over two lines": each_line(lambda line: line + ',"a\nb"').replace('"a\nb"', "Note", 1),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_log_reads_the_same_however_it_was_saved(save, content):
    trace = read(save(content))
    assert events(trace) == EVENTS
    assert (trace.streams, trace.blocks, trace.peak_live_bytes, trace.warnings) == (("0x0", "0x2"), 3, 2049000, ())


def test_failures_and_empty_blocks_are_counted(save):
    log = open_log(save(LOG))
    list(log.batches())
    assert (log.allocations, log.frees, log.failures) == (4, 2, 1)


BAD = [
    (LOG.replace("2048000", "1.07E+09"), r"line 3: size '1.07E\+09' was rounded"),
    ("Title\n\n" + LOG.replace("\n8", "\n\n8").replace(",500,", ",-5,"), "line 12: size '-5' is negative"),
    (LOG.replace(",500,", ",1.07E+09,").rstrip(), "line 8: size .* rounded"),
    (LOG.replace(",500,", ",,"), "line 8: size is empty"),
    (LOG.replace(",500,", ",1.000,"), "line 8: size '1.000' is ambiguous"),
    (LOG.replace(",500,", ",1,500,"), "line 8: the row has 7 cells, and the header has 6"),
    (LOG.replace(",500,", f",{2**63},"), "line 8: .* overflows"),
    (rows(("allocate", 1, 2**62), ("allocate", 2, 2**62 + 1)), "line 3: the live sizes add up"),
    (LOG.replace("0x7f10", "1.39E+14"), "line 3: pointer .* rounded"),
    (LOG.replace("0x7f10", "0xZZ"), "line 3: pointer '0xZZ' is not a hexadecimal"),
    (LOG.replace("free", "\x1b[2J"), r"line 6: action '\\x1b\[2J' is not"),
    (LOG.replace("0x7f10", '"0x7f10'), "line 3: a quote opens here"),
    (LOG.replace("Size", "Bulk"), "line 1: the header has no column named size"),
    (LOG.replace("Thread", "Size"), "line 1: the header has two columns named size"),
    (HEADER.replace("\n", ",cupool_v99_done\n"), "format version 99"),
    (LOG + "x" * 200_000 + "\n", "line 9: the line is longer than the limit"),
    (gzip.compress(HEADER.encode() + b"x" * (20 << 20), 1), "line 2: the line is longer than the limit"),
    (gzip.compress(HEADER.encode() + b"\n" * (9 << 20), 1), "more blank lines than"),
    (gzip.compress(LOG.encode())[:-8] + bytes(8), "gzip data is damaged"),
    (b"PK\x03\x04....", "Excel workbook"),
    ("", "the file is empty"),
    ("id,lower,upper,size\na,0,1,2\n", "lists lifetimes"),
]


@pytest.mark.parametrize(("content", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_log_names_the_file_line_and_cause(save, content, message):
    path = save(content)
    with pytest.raises(InputError, match=message) as caught:
        read_trace(path)
    assert str(caught.value).startswith(str(path))


OTHER_KINDS = {
    "json on one line": lambda: json.dumps({"traceEvents": [{"id": 1, "size": 2}] * 50_000}).encode(),
    "json on many lines": lambda: json.dumps([{"action": "alloc"}] * 5000, indent=1).encode(),
    "a wide table": lambda: (b"1.5," * 20_000 + b"\n") * 30,
    "another table": lambda: b"id,name,size\n1,a,2\n",
    "a page with a long script": lambda: b"<html>\n<script>" + b"x" * 300_000 + b"\n",
    "zeros": lambda: gzip.compress(bytes(20 << 20), 1),
    "noise": lambda: random.Random(0).randbytes(300_001),
    "every byte": lambda: bytes(range(256)),
    "a zip archive": lambda: b"PK\x03\x04....",
    "a pickled list": lambda: pickle.dumps([1, 2, 3]),
    "a pickled dict": lambda: pickle.dumps({"weights": bytes(20 << 20)}),
    "a pickled array": lambda: pickle.dumps(np.zeros(3)),
}


@pytest.mark.parametrize("size", [None, 100 << 30])
@pytest.mark.parametrize("make", OTHER_KINDS.values(), ids=OTHER_KINDS)
def test_a_file_of_another_kind_is_refused_as_that(save, make, size):
    path = save(make())
    if size:
        os.truncate(path, size)
    with pytest.raises(InputError, match=r"not a kind of file .* RMM logs .* PyTorch memory snapshots .* lifetimes"):
        read(path)
    path.unlink()


def test_a_missing_file_or_a_folder(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read(tmp_path / "absent")
    with pytest.raises(InputError, match="directory"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (_source, "MAX_UNPACKED_BYTES", "unpacked size"),
        (_source, "RATIO_APPLIES_FROM", "times its size"),
        (_model, "MAX_EVENTS", "more events"),
    ],
)
def test_limits(save, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 1000)
    with pytest.raises(InputError, match=message):
        read(save(gzip.compress(rows(*[("allocate", 1, 1), ("free", 1, 1)] * 30_000).encode())))


def test_a_log_cut_anywhere_is_read_as_far_as_it_goes(save):
    text = rows(*[("allocate", pointer, 1234) for pointer in range(1, 6)])
    for length in range(len(HEADER), len(text)):
        trace = read(save(text[:length]))
        whole = text[: length + 1].count("\n") - 1
        assert trace.size.tolist() == [1234] * whole
        assert any("cut off" in warning for warning in trace.warnings) == ("\n" not in text[length - 1 : length + 1])


@pytest.mark.parametrize(
    ("extra", "held"), [("", None), (",0,4096,job.py:1 (f),", 4096), (",0,4096,job.py:1 (f),0,7,,", 4096)]
)
def test_the_tail_of_a_log_needs_no_header(save, extra, held):
    rows = ["ate,0x10,8,0", "7,10:00:01.5,allocate,0x20,512,0x2", "7,10:00:02.5,free,0x10,8,0"]
    summary = summarise(open_log(save("".join(f"{row}{extra}\n" for row in rows))))
    assert (summary.events, summary.peak_live_bytes, summary.peak_held_bytes) == (2, 520, held)
    assert "line 2: the trace starts mid-run with no header" in summary.warnings[0]


@given(st.lists(st.sampled_from([b"a", b"0123456789", b",", b",", b'"', b" ", b"\n", b"\xac", b"a,b\n", b'"a,",\n'])))
def test_the_fast_splitter_agrees_with_the_csv_module_or_declines(parts):
    text = b"".join(parts) + b"\n"
    if found := _columns.split(text, text.count(b"\n"), ",", 2):
        columns, lines = found
        rows = list(csv.reader(io.StringIO(text.decode("latin-1")), skipinitialspace=True))
        assert lines.tolist() == [line for line, row in enumerate(rows) if row]
        for place, column in enumerate(columns):
            cells = [row[place].encode("latin-1") for row in rows if row]
            labels, firsts = column.labels()
            assert column.cells() == cells
            assert [firsts[label] for label in labels] == [cells.index(cell) for cell in cells]


def test_the_fast_splitter_takes_quotes_padding_and_empty_lines():
    columns, lines = _columns.split(b'"a;b"; 1\n\nc;""\n', 3, ";", 2)
    assert ([column.cells() for column in columns], lines.tolist()) == ([[b"a;b", b"c"], [b"1", b""]], [0, 2])


def test_a_cut_off_gzip_file(save):
    packed = gzip.compress(rows(*[("allocate", pointer, 1234) for pointer in range(1, 3000)]).encode())
    trace = read(save(packed[: len(packed) // 2]))
    assert 1000 < len(trace) < 2000
    assert set(trace.size.tolist()) == {1234}
    assert f"line {len(trace) + 1}: the file is cut off" in trace.warnings[0]


def test_blocks_from_before_the_log_count_towards_the_peak(save):
    trace = read(save(rows(("allocate", 1, 10), ("free", 2, 100), ("allocate", 2, 5), ("free", 1, 10))))
    assert events(trace) == [
        (True, 0, 100, 0),
        (True, 1, 10, 0),
        (False, 0, 100, 0),
        (True, 2, 5, 0),
        (False, 1, 10, 0),
    ]
    assert trace.peak_live_bytes == 110
    assert "line 3: the trace starts mid-run" in trace.warnings[0]


@pytest.mark.parametrize(
    ("log", "peak", "warning"),
    [
        ([("allocate", 1, 10), ("free", 1, 10), ("free", 1, 10)], 10, "line 4: a second free"),
        ([("allocate", 1, 10), ("allocate", 1, 20), ("free", 1, 10), ("allocate", 2, 1)], 21, "line 3: an address"),
        ([("allocate", 1, 10), ("free", 1, 16), ("allocate", 2, 10)], 10, "line 3: the size freed differs"),
    ],
)
def test_rows_that_do_not_pair(save, log, peak, warning):
    trace = read(save(rows(*log)))
    assert trace.peak_live_bytes == peak
    assert len(trace.warnings) == 1
    assert warning in trace.warnings[0]


def test_an_empty_block_may_share_a_live_address(save):
    trace = read(save(rows(("allocate", 1, 10), ("allocate", 1, 0), ("free", 1, 0), ("allocate", 2, 5))))
    assert (trace.peak_live_bytes, trace.warnings) == (15, ())


def test_devices_may_share_an_address(save):
    trace = read(save("Action,Pointer,Size,Stream,Device\nallocate,0x1,5,0,0\nallocate,0x1,7,0,3\nfree,0x1,7,0,3\n"))
    assert (trace.block.tolist(), trace.device.tolist(), trace.warnings) == ([0, 1, 1], [0, 3, 3], ())


@pytest.mark.parametrize(
    "times",
    [
        ["23:59:59.500000", "00:00:00.000000", "23:59:59.999999", "00:00:01.500000"],
        ["10:00:00:000000", "10:00:00:500000", "10:00:00:400000", "10:00:02:000000"],
        ["1700000000.25", "1700000000.75", "1700000000.75", "1700000002.25"],
        ["1700000000000", "1700000000500", "1700000000500", "1700000002000"],
        ["1700000000000000", "1700000000500000", "1700000000500000", "1700000002000000"],
        ["1700000000000000000", "1700000000500000000", "1700000000500000000", "1700000002000000000"],
        ["2024-01-01 23:59:59", "2024-01-01T23:59:59.5", "2024-01-01 23:59:59.5", "2024-01-02 00:00:01"],
    ],
)
def test_times(save, times):
    log = open_log(save(HEADER + "".join(f"1,{time},allocate,{i + 1},1,0\n" for i, time in enumerate(times))))
    (batch,) = log.batches()
    assert batch.events["time"] == pytest.approx([0, 0.5, 0.5, 2], abs=1e-5)


def test_times_that_a_spreadsheet_rounded_only_warn(save):
    trace = read(save(LOG.replace("10:00:00.000002", "00:00.0")))
    assert events(trace) == EVENTS
    assert "line 3: time '00:00.0' was rounded" in trace.warnings[0]


def timed_rows(step, count=200, clock="14:{:02}:{:09.6f}"):
    """Arrays that grow, of which two are alive at once, with `step` seconds between the rows."""
    log = []
    for number in range(count):
        log.append(("allocate", 0x1000 * (number % 7 + 1), 1000 + number))
        if number:
            log.append(("free", 0x1000 * ((number - 1) % 7 + 1), 999 + number))
    return [
        [str(1 + at % 2), clock.format(int(at * step // 60), at * step % 60), action, hex(pointer), str(size), "0"]
        for at, (action, pointer, size) in enumerate(log)
    ]


def as_text(log):
    return HEADER + "".join(",".join(row) + "\n" for row in log)


ORDERS = {
    "size": lambda log: sorted(log, key=lambda row: int(row[4])),
    "falling size": lambda log: sorted(log, key=lambda row: -int(row[4])),
    "pointer": lambda log: sorted(log, key=lambda row: row[3]),
    "action": lambda log: sorted(log, key=lambda row: row[2]),
    "thread": lambda log: sorted(log, key=lambda row: row[0]),
    "falling time": lambda log: log[::-1],
    "shuffled": lambda log: random.Random(0).sample(log, len(log)),
}


@pytest.mark.parametrize(
    ("step", "clock"), [(0.002, "14:{:02}:{:09.6f}"), (3, "14:{:02}:{:09.6f}"), (0.1, "{:02}:{:04.1f}")]
)
@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_sorted_log_is_refused_as_that(save, monkeypatch, order, step, clock):
    monkeypatch.setattr(_source, "PIECE_BYTES", 3000)
    log = timed_rows(step, clock=clock)
    assert read(save(as_text(log))).peak_live_bytes == 1198 + 1199
    with pytest.raises(InputError, match=r"line \d+: the rows .*out of time order.* sort the rows by Time"):
        read(save(as_text(order(log))))


def test_rows_that_were_moved_are_refused(save):
    log = timed_rows(1)
    log.insert(20, log.pop(10))
    with pytest.raises(InputError, match=r"line 22: .* this one is 10 s earlier"):
        read(save(as_text(log)))


def test_a_log_sorted_by_size_with_no_times_gets_a_warning(save):
    text = as_text(ORDERS["size"](timed_rows(1))).replace("Time", "Note")
    assert any("in order of size" in warning for warning in read(save(text)).warnings)
    assert read(save(as_text(timed_rows(1)).replace("Time", "Note"))).warnings == ()


@pytest.mark.parametrize("hour", ["09", "13"], ids=["the next morning", "winter time"])
def test_a_clock_that_goes_far_back_gets_a_warning(save, hour):
    log = timed_rows(1)
    for row in log[100:]:
        row[1] = hour + row[1][2:]
    trace = read(save(as_text(log)))
    (warning,) = trace.warnings
    assert trace.peak_live_bytes == 1198 + 1199 and "line 102: the time goes far back" in warning


def test_threads_may_stamp_their_rows_a_little_late(save):
    log = timed_rows(0.002)
    for first, second in zip(log[::2], log[1::2], strict=False):
        first[1], second[1] = second[1], first[1]
    trace = read(save(as_text(log)))
    assert (trace.peak_live_bytes, trace.warnings) == (1198 + 1199, ())


@pytest.mark.parametrize("piece", [1, 1000, 1 << 20])
def test_joined_logs_each_have_their_own_clock(save, monkeypatch, piece):
    monkeypatch.setattr(_source, "PIECE_BYTES", piece)
    text = as_text(timed_rows(1, count=20))
    assert read(save(text + text.replace("0x", "0x1"))).peak_live_bytes == 1019 + 1018 + 1019


def test_a_gzip_file_of_several_members_cut_anywhere(save):
    first = gzip.compress(rows(("allocate", 1, 10)).encode())
    second = gzip.compress(b"1,0,allocate,0x2,5,0\n")
    for length in range(1, len(second)):
        trace = read(save(first + second[:length]))
        assert trace.size.tolist() in ([10], [10, 5]) and "cut off" in trace.warnings[0]


def test_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[LOG]).start()
    assert events(read(tmp_path / "pipe")) == EVENTS


def test_many_batches_keep_blocks_and_line_numbers(save, monkeypatch):
    monkeypatch.setattr(_source, "PIECE_BYTES", 100_003)
    rng = np.random.default_rng(0)
    count = 30_000
    order = rng.permutation(count).tolist()
    text = rows(
        *[("allocate", 512 * (i + 1), i + 1) for i in range(count)], *[("free", 512 * (i + 1), i + 1) for i in order]
    )
    text = text.replace(",0\n", ',0,"a,\r\nb"\r\n').replace("Stream\n", "Stream,Note\n")
    trace = read(save(text))
    assert (trace.block[count:].tolist(), trace.warnings) == (order, ())
    with pytest.raises(InputError, match=f"line {4 * count + 2}: size"):
        read(save(text + "1,0,free,0x1,many,0,\n"))
    assert len(text) > 10 * _table.MAX_LINE_BYTES


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["allocate", "free"]), st.integers(0, 6), st.integers(0, 3)), max_size=40))
def test_any_rows_give_a_trace_that_replays(tmp_path_factory, log):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(rows(*log))
    trace = read(path)
    live, made, peak = {}, 0, 0
    for is_allocation, block, size, _ in events(trace):
        if is_allocation:
            assert block == made
            assert size > 0
            live[block], made = size, made + 1
        else:
            assert live.pop(block) == size
        peak = max(peak, sum(live.values()))
    assert (trace.blocks, trace.peak_live_bytes) == (made, peak)


def test_lifetimes_of_a_trace(save):
    lifetimes = read(save(LOG)).lifetimes()
    assert list(lifetimes.ids) == ["0", "1", "2"]
    assert [each.tolist() for each in (lifetimes.lower, lifetimes.upper, lifetimes.size)] == [
        [0, 1, 3],
        [2, 4, 4],
        [1000, 2048000, 500],
    ]
