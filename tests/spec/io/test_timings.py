import pytest

from layersim.spec.errors import LayersimError
from layersim.spec.io.timings import BLANK_TIMINGS, blank_timings, parse_size, read_timings, size_text


def read(tmp_path, text, source="{}"):
    (path := tmp_path / "times.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_timings(source.format(path))


@pytest.mark.parametrize(
    "text",
    [
        "op,tokens,time_us\nnorm,8192,95.5\n",
        "\ufeffOP;Tokens;Time (µs)\r\nNorm;8.192;95,5\r\n",
        "op\ttokens\ttime [ms]\nnorm\t8,192\t0.0955\n".encode("utf-16"),
        'My kernel, on an H100\n\nop,tokens,time_us\n,,\nnorm,8192,"95,5"\n\nTotal,8192,95.5\n',
        "sep=;\nop;tokens;time_ms\nnorm;8 192;9,55E-02\n",
        ",op,tokens,Triton (ms)\n0,norm,8192.000000,0.095500\n",
        "op,tokens,time,note\nnorm,8k,95.5 us,warm\n",
        "op,tokens,time_us\nnorm,8192,0.0955 ms\n",
        "op,tokens,baseline_us,time_us,GB/s,tokens_per_s\nnorm,8192,200,95.5,1200,3\n",
        "op,tokens,mine (ns),TFLOP/s\nnorm,8192,95500,4\n",
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, text):
    (row,) = read(tmp_path, text).rows
    assert (row.op, parse_size("tokens", row.cells["tokens"]), row.ms) == ("norm", 8192, pytest.approx(0.0955))


def test_the_op_and_one_of_several_providers_can_be_named_beside_the_file(tmp_path):
    text = "tokens,FLA (ms),Mine (ms)\n8192.000000,0.200000,0.100000\n"
    assert [(row.op, row.ms) for row in read(tmp_path, text, "gdn={}:mine").rows] == [("gdn", 0.1)]
    with pytest.raises(LayersimError, match=r"'FLA \(ms\)' and 'Mine \(ms\)' all hold times; choose one"):
        read(tmp_path, text, "gdn={}")


@pytest.mark.parametrize(
    ("cells", "times_ms"),
    [(("1,234", "0,5"), [1.234, 0.5]), (("1.234", "0.5"), [1.234, 0.5]), (("1.234,5", "2,000"), [1234.5, 2])],
)
def test_other_numbers_of_the_column_settle_the_decimal_mark(tmp_path, cells, times_ms):
    text = "op;tokens;time_ms\n" + "".join(f"norm;8;{cell}\n" for cell in cells)
    assert [row.ms for row in read(tmp_path, text).rows] == times_ms


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("N,Triton\n8,1\n", "no row is a header with a column named tokens or seqlens"),
        ("tokens,time_us\n8,1\n", "does not say which op was timed"),
        ("op,tokens,time\nnorm,8,95\n", "line 2: '95' in the column 'time' has no clear unit"),
        ("op,tokens,Triton (GB/s)\nnorm,8,95\n", "has a unit of time"),
        ("op,tokens,time_us\nnorm,8,95,5\n", "line 2 has more cells than the header"),
        ("op;tokens;time_us\nnorm;8;1.234\n", "line 2: 1.234 is ambiguous"),
        ("op;tokens;time_us\nnorm;8;0,5\nnorm;9;1.234\n", "line 3: 1.234 is ambiguous"),
        ('op,tokens,time_us\nnorm,8,"1,234"\n', "line 2: 1,234 is ambiguous"),
        ("op,tokens,time_us\nnorm,8,fast\n", "line 2: 'fast' is not a time"),
        ("op,tokens,time_us\nnorm,8,0\n", "line 2: '0' is not a time"),
        ("op,tokens,Tokens,time_us\nnorm,8,8,1\n", "two columns named 'tokens'"),
        (b"op,tokens,time_\xb5s\n", "not UTF-8"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, text, message):
    with pytest.raises(LayersimError, match=message):
        read(tmp_path, text)


def test_lengths_keep_their_count_first():
    lengths = (1,) * 64 + (3,)
    assert (size_text(lengths), parse_size("seqlens", "64x1+3")) == ("64x1+3", lengths)
    with pytest.raises(LayersimError, match=r"128\.000 is ambiguous"):
        parse_size("tokens", "128.000")


def test_a_file_with_times_in_it_is_never_replaced(tmp_path):
    blank = blank_timings([{"op": "conv+gdn_inputs", "tokens": 8, "seqlens": (4, 4), "conv.width": 4}]).encode()
    for _ in range(2):
        BLANK_TIMINGS.write(path := tmp_path / "shapes.csv", blank)
    path.write_bytes(blank.removesuffix(b"\n") + b"95\n")
    with pytest.raises(LayersimError, match="it exists"):
        BLANK_TIMINGS.write(path, blank)


def test_a_spread_or_a_baseline_is_the_time_only_if_it_is_chosen(tmp_path):
    text = "op,tokens,X (ms),X-min (ms),X-max (ms)\nnorm,8,2,1,3\n"
    assert read(tmp_path, text).rows[0].ms == 2
    with pytest.raises(LayersimError, match=r"times.csv:X \(ms\)'"):
        read(tmp_path, "op,tokens,X (ms),Y (ms),Y-max (ms)\nnorm,8,2,1,3\n")
    for title in ("baseline_us", "std_us"):
        text = f"op,tokens,mine,{title}\nnorm,8,95,200\n"
        with pytest.raises(LayersimError, match=f"mine and {title}.*times.csv:COLUMN"):
            read(tmp_path, text)
        assert read(tmp_path, text, f"{{}}:{title}").rows[0].ms == 0.2


@pytest.mark.parametrize(
    ("titles", "rows", "doubted"),
    [
        ("time_us,std_us", ["120,5,"], True),
        ("time_us,TFLOP/s", ["120,5", "95.5"], True),
        ("time_us,std_us,iters", ["120,5,3", "95,2,"], True),
        ("time_ms,iters", ["1,05"], True),
        ("time_us,std_us", ["1,205"], True),
        ("time_us,std_us", ["120,5", "95,2"], False),
        ("time_us,std_us", ["120.0,5,", "95"], False),
        ("time_ms,std_us", ["1,205"], False),
        ("time_us,std_us,note", ["120,5,warm", "95,2"], False),
        ("time_us,std_us", ["120,5", "-"], False),
    ],
)
def test_a_comma_in_a_time_is_doubted_where_the_row_shows_it(tmp_path, titles, rows, doubted):
    first, *_ = read(tmp_path, f"op,tokens,{titles}" + "".join(f"\nnorm,8192,{row}" for row in rows)).rows
    assert ["is ambiguous" in reason for reason in first.doubts.values()] == [True] * doubted
