import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from layersim.spec.errors import LayersimError
from layersim.spec.request.workload import Piece, describe_seqlens, parse_count, parse_seqlens, schedule

seeded = settings(derandomize=True, deadline=None)
LENGTHS = st.lists(st.integers(1, 100_000), min_size=1, max_size=20)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((value, (8192,)) for value in (8192, "8192", "8k", " 8K ", "8,192", "8_192", [8192], ["8k"])),
        *((value, (8192,) * 4) for value in ("4x8192", "8192x4", "4 X 8k", "4*8,192", "4\u00d78k")),
        ("2x4096+100", (4096, 4096, 100)),
        ("28,672 + 4k", (28672, 4096)),
        ("262,144", (262144,)),
        ("100,000", (100000,)),
        ("1,026", (1026,)),
        ("1.5k", (1536,)),
        ("1M", (2**20,)),
    ],
)
def test_forms(value, expected):
    assert parse_seqlens(value) == expected
    assert parse_seqlens(value, batch=2) == expected * 2


@pytest.mark.parametrize("value", ["1024,2048", "128,256", "64,128", "100,200", "8k,4k", "1,63,64", "8, 192"])
def test_a_comma_that_may_part_two_lengths_is_refused(value):
    with pytest.raises(LayersimError, match=r"ambiguous; join sequences with \+"):
        parse_seqlens(value)


@pytest.mark.parametrize(
    "value",
    [
        *("", "0", "-5", "0x8", "8k+", "x4", "2x2x2", "nan", "1e99", "8.192", "8.000", "8 192", "17m"),
        *("9m+9m", "99999x99999", "9" * 9999, "1+" * 10**6 + "1", 0, True, None, 1.5, [], [4, 0], [[4]]),
        *(range(1, 10**12), 10**5000),
    ],
    ids=lambda value: type(value).__name__,
)
def test_bad_lengths_get_a_short_message(value):
    with pytest.raises(LayersimError, match=r"^--seqlens") as error:
        parse_seqlens(value)
    assert len(str(error.value)) < 200


@pytest.mark.parametrize("batch", [0, -1, 65_537, 10**12])
def test_a_bad_batch_is_refused(batch):
    with pytest.raises(LayersimError, match="--batch"):
        parse_seqlens("1", batch)


@seeded
@given(LENGTHS)
def test_written_lengths_are_read_back(lengths):
    assert parse_seqlens("+".join(map(str, lengths))) == parse_seqlens(lengths) == tuple(lengths)


@seeded
@given(st.text("0123456789kx+,._- ", max_size=12) | st.text(max_size=8))
def test_any_text_is_read_or_refused(text):
    try:
        lengths = parse_seqlens(text)
    except LayersimError:
        return
    assert min(lengths) > 0 and sum(lengths) <= 2**24


def test_descriptions():
    assert describe_seqlens((8192,)) == "1 sequence of 8,192 tokens"
    assert describe_seqlens((8192,) * 4) == "4 sequences of 8,192 tokens"
    assert describe_seqlens((4096, 4096, 100)) == "3 sequences of 2 x 4,096 + 100 tokens"
    assert describe_seqlens(range(1, 101)) == "100 sequences of 1 to 100 tokens, 5,050 in all"


@seeded
@given(LENGTHS)
@example([100, 101] * 30_000 + [10_000_000])
def test_a_description_is_short(lengths):
    assert len(describe_seqlens(lengths)) < 60


def test_a_pass_is_filled_across_sequences():
    assert schedule((5, 2), 4) == ((Piece(0, 0, 4),), (Piece(0, 4, 1), Piece(1, 0, 2)))
    assert schedule((5, 2), None) == ((Piece(0, 0, 5), Piece(1, 0, 2)),)


@seeded
@given(LENGTHS, st.integers(500, 200_000))
def test_every_token_is_scheduled_once_and_in_order(lengths, chunk):
    passes = schedule(lengths, chunk)
    *full, last = [sum(piece.length for piece in pieces) for pieces in passes]
    assert set(full) <= {chunk} and 0 < last <= chunk
    done = [0] * len(lengths)
    for piece in (piece for pieces in passes for piece in pieces):
        assert piece.prefix == done[piece.sequence] and piece.length > 0
        done[piece.sequence] += piece.length
    assert done == lengths


def test_chunk_limits():
    assert parse_count("8k", "--chunk") == 8192
    assert len(schedule((8192,), 2)) == 4096
    with pytest.raises(LayersimError, match="more than 4,096 passes; use at least 2"):
        schedule((8192,), 1)
    with pytest.raises(LayersimError, match="--chunk: must be from 1"):
        schedule((8192,), 0)
