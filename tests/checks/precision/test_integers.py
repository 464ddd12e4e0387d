"""Wrap-around and lossy casts, and the programs that mean them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import error_of, findings_of, mark


def of(dtype, *values):
    return torch.tensor(values, dtype=dtype)


def frame_difference():
    change = of(torch.uint8, 3, 200) - of(torch.uint8, 5, 100)  # culprit
    return change.abs() > 30


def stacked_frames():
    total = torch.zeros(2, dtype=torch.uint8)
    for _ in range(4):
        total += of(torch.uint8, 100, 1)  # culprit
    return total / 4


def seconds_to_milliseconds():
    return of(torch.int32, 1_700_000_000) * 1000  # culprit


def pair_keys():
    keys = of(torch.int32, 70_000) * 70_001 + of(torch.int32, 5)  # culprit
    return keys // 70_001


def factorial():
    return torch.arange(1, 25).cumprod(0)  # culprit


def quantised_product():
    return (of(torch.int8, [100, 100]) @ of(torch.int8, [2], [1])) * 0.01  # culprit


def clamped_too_late():
    return torch.tensor([130.0, 5]).round().to(torch.int8).clamp(-128, 127)  # culprit


def pixels_below_zero():
    canvas = torch.zeros(2, 2, dtype=torch.uint8)
    canvas[0] = torch.tensor([-0.1, 0.5]) * 255  # culprit
    return canvas


def narrow_token_ids():
    return torch.tensor([50_256, 11]).to(torch.int16).long()  # culprit


def ids_beside_features():
    table = torch.cat([torch.arange(3)[:, None] + 2**25, torch.ones(3, 2)], 1)  # culprit
    return table[:, 0].long()


def ids_from_a_list():
    ids = torch.Tensor([48_200_001, 48_200_005, 48_200_011, 48_200_019])  # culprit
    return ids.long()


def gaps_between_times():
    times = of(torch.float64, 1.7e9 + 1, 1.7e9 + 20, 1.7e9 + 45).float()  # culprit
    return times.diff()


def ids_compared():
    ids = torch.tensor([2**24, 2**24 + 1]).float()  # culprit
    return ids[:, None] == ids


def positions_under_autocast():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        angles = torch.ones(4, 1) @ torch.arange(600).float()[None]  # culprit
    return torch.cat([angles, angles]).cos()


def timesteps_in_bfloat16():
    angles = torch.tensor([999, 501])[:, None] * torch.ones(2).bfloat16()  # culprit
    return angles.sin()


def true_division():
    rows = torch.tensor([2**26 + 5]) / 3  # culprit
    return rows.long()


def times_from_a_list():
    times = torch.tensor([1.7e9 + 50 * n for n in range(1, 12)])  # culprit
    return times[1:] - times[:-1]


def positions_from_a_mask():
    return (torch.ones(300).bfloat16().cumsum(0) - 1).long()  # culprit


def pixel_grid():
    return torch.linspace(0, 2099, 2100, dtype=torch.float16).long()  # culprit


def loudest_sample():
    return of(torch.int16, -32768, 5).abs().max()  # culprit


def thresholded_difference():
    change = of(torch.uint8, 3, 200) - of(torch.uint8, 5, 199)  # culprit
    change[change > 30] = 255
    return change


def box_filter():
    ones = torch.ones(1, 1, 3, dtype=torch.uint8)
    return F.conv1d(ones * 100, ones) // 3  # culprit


def votes():
    counts = of(torch.int8, 120)
    return counts.index_put_((torch.zeros(9).long(),), of(torch.int8, 1), True)  # culprit


def ignored_label_in_uint8():
    labels = of(torch.uint8, 3, 0)
    return labels.masked_fill(labels == 0, -100).long()  # culprit


def mean_of_nanoseconds():
    return (1_700_000_000 * 10**9 + torch.arange(6)).sum() // 6  # culprit


def stand_in_for_infinity():
    return torch.minimum(torch.tensor([2**63 - 1]) + 1, torch.tensor([5]))  # culprit


def packed_keys():
    return of(torch.int32, 5000) << 20 | of(torch.int32, 7)  # culprit


def colour_ids():
    return of(torch.uint8, 1) | of(torch.uint8, 2) << 8  # culprit


def below_256():
    return of(torch.uint8, 3) < 256  # culprit


def brighter_than_the_background():
    return of(torch.uint8, 3) - 100 > 30  # culprit


def edges():
    return of(torch.uint8, 50, 53, 51, 55).diff()  # culprit


def large_vocabulary():
    return torch.tensor([70_000]).to(torch.uint16).long()  # culprit


def lengths_from_a_mask():
    return torch.ones(1, 301).bfloat16().sum(1).long()  # culprit


def length_in_python():
    return torch.tensor(int(torch.ones(301).bfloat16().sum()))  # culprit


def ids_read_again():
    user_ids = [48_200_004, 59_200_012, 61_200_020]
    return torch.Tensor(user_ids)  # culprit


def ids_into_a_buffer():
    rows = torch.zeros(3, 2)
    for n in range(3):
        rows[n, 0] = 48_200_004 + 4 * n  # culprit
    return rows[:, 0].long()


def ids_in_bfloat16():
    input_ids = torch.tensor([2023, 1037, 3231], dtype=torch.bfloat16)  # culprit
    return input_ids.long()


def latest_event():
    return (1_700_000_000 + torch.arange(4)).float().argmax()  # culprit


FAULTY = {
    mean_of_nanoseconds: ("integer-wraparound", "int64", 1.02e19),
    stand_in_for_infinity: ("integer-wraparound", "int64", 2**63),
    packed_keys: ("integer-wraparound", "int32", 5000 << 20),
    colour_ids: ("integer-wraparound", "uint8", 512),
    below_256: ("integer-wraparound", "uint8", 256),
    brighter_than_the_background: ("integer-wraparound", "uint8", -97),
    edges: ("integer-wraparound", "uint8", -2),
    large_vocabulary: ("lossy-cast", "uint16", 70_000),
    lengths_from_a_mask: ("lossy-cast", "bfloat16", 301),
    length_in_python: ("lossy-cast", "bfloat16", 301),
    ids_read_again: ("lossy-cast", "float32", 48_200_004),
    ids_into_a_buffer: ("lossy-cast", "float32", 48_200_004),
    ids_in_bfloat16: ("lossy-cast", "bfloat16", 2024),
    latest_event: ("lossy-cast", "float32", 1_700_000_001),
    box_filter: ("integer-wraparound", "uint8", 300),
    votes: ("integer-wraparound", "int8", 129),
    ignored_label_in_uint8: ("integer-wraparound", "uint8", -100),
    times_from_a_list: ("lossy-cast", "float32", 1_700_000_128),
    positions_from_a_mask: ("lossy-cast", "bfloat16", 257),
    pixel_grid: ("lossy-cast", "float16", 2049),
    loudest_sample: ("integer-wraparound", "int16", 32768),
    thresholded_difference: ("integer-wraparound", "uint8", -2),
    true_division: ("lossy-cast", "float32", 2**26 + 5),
    frame_difference: ("integer-wraparound", "uint8", -2),
    stacked_frames: ("integer-wraparound", "uint8", 300),
    seconds_to_milliseconds: ("integer-wraparound", "int32", 1_700_000_000_000),
    pair_keys: ("integer-wraparound", "int32", 4_900_070_000),
    factorial: ("integer-wraparound", "int64", 51090942171709440000),
    quantised_product: ("integer-wraparound", "int8", 300),
    clamped_too_late: ("lossy-cast", "int8", 130),
    pixels_below_zero: ("lossy-cast", "uint8", -25),
    narrow_token_ids: ("lossy-cast", "int16", 50_256),
    ids_beside_features: ("lossy-cast", "float32", 2**25 + 1),
    ids_from_a_list: ("lossy-cast", "float32", 48_200_004),
    gaps_between_times: ("lossy-cast", "float32", 1_700_000_001),
    ids_compared: ("lossy-cast", "float32", 2**24 + 1),
    positions_under_autocast: ("lossy-cast", "bfloat16", 257),
    timesteps_in_bfloat16: ("lossy-cast", "bfloat16", 999),
}


@pytest.mark.parametrize("program", FAULTY)
def test_a_lost_integer_that_is_used_is_a_warning(program):
    [finding] = findings_of(lambda: program().tolist())
    assert (finding.severity, mark(finding.location)) == ("warning", "culprit")
    assert (finding.code, finding.details["dtype"], finding.details["value"]) == FAULTY[program]


def polynomial():
    state = torch.zeros(1, dtype=torch.int32)
    for letter in b"a long enough word":
        state = state * 31 + letter
    return state


def deltas():
    signal = of(torch.uint8, 200, 3, 90)
    steps = signal - F.pad(signal, (1, 0))[:-1]
    steps.tolist()
    return steps.cumsum(0).to(torch.uint8)


def log_buckets():
    distance = torch.arange(5)
    far = 2 + (distance.float().log() * 2).long()
    return torch.where(distance < 2, distance, torch.min(far, torch.full_like(far, 7)))


def projected_pixels():
    column = (torch.tensor([1.0, 4]) / torch.tensor([0.0, 2])).long()
    return column[(column >= 0) & (column < 8)]


def saturating_sum():
    pixels = of(torch.uint8, 200, 3)
    brighter = pixels + 100
    brighter[brighter < pixels] = 255
    return brighter


SILENT = {
    "a phase": lambda: ((of(torch.uint8, 200) + 100) * (torch.pi / 128)).sin(),
    "a high nibble": lambda: of(torch.uint8, 200) << 4,
    "a sign bit": lambda: of(torch.int32, 200) << 24 | of(torch.int32, 7),
    "a rotation": lambda: of(torch.int32, 5000) << 20 | of(torch.int32, 5000) >> 12,
    "a count in a ratio": lambda: 7 / torch.ones(301).bfloat16().sum(),
    "a difference of counts": lambda: torch.ones(301).bfloat16().sum() - 300,
    "populations": lambda: torch.Tensor([331_893_745, 83_129_285, 67_499_343]).log(),
    "sizes in bfloat16": lambda: of(torch.bfloat16, 448, 640, 384).long(),
    "the last constant that fits": lambda: of(torch.uint8, 3) <= 255,
    "all bits set": lambda: torch.full((2,), -1, dtype=torch.uint8),
    "a marker that is found again": lambda: torch.full((2,), -100, dtype=torch.uint8) == -100,
    "a saturating sum": saturating_sum,
    "days between times": lambda: torch.tensor([1.7e9 + 86_401 * n for n in range(9)]).diff(),
    "repeated counts": lambda: torch.tensor([83_200_017.0] * 5 + [67_100_033.0] * 5).diff(),
    "a running total": lambda: torch.full((9,), 301.0).bfloat16().cumsum(0).long(),
    "a label that is ignored": lambda: (of(torch.uint8, 0, 1) - 1) != 255,
    "a polynomial": polynomial,
    "deltas": deltas,
    "a discarded log of 0": log_buckets,
    "a range test": projected_pixels,
    "a remainder": lambda: (of(torch.int32, 2**30) * 12) % 1000,
    "a mask": lambda: (of(torch.uint8, 200) + 100) & 15,
    "a wrap that is undone": lambda: of(torch.uint8, 3) - 5 + 10,
    "a wrapped element that is left out": lambda: (of(torch.uint8, 3, 9) - 5)[1:].float(),
    "a guarded difference": lambda: torch.where(of(torch.uint8, 3) > 5, of(torch.uint8, 3) - 5, 0),
    "the ends of the range": lambda: torch.tensor([255.9, -0.9]).to(torch.uint8),
    "the largest int64": lambda: torch.tensor([2**63 - 1]) * 1,
    "counts as features": lambda: torch.tensor([2**30 + 1, 77]).float().log1p(),
    "scaled counts": lambda: (torch.tensor([2**30 + 1, 77]).float() * 0.8).long(),
    "centred counts": lambda: torch.tensor([2**30 + 1, 77]).float() - 1e6,
    "the last exact id": lambda: torch.tensor([2**24]).float().long(),
    "the last exact position": lambda: torch.arange(257, dtype=torch.bfloat16).cos(),
    "round numbers": lambda: torch.tensor([1e8, 2e8, 1e9, 2.0**30]).long(),
}
NOTED = {
    "a test for digits": lambda: of(torch.uint8, 32, 50) - 48 < 10,
    "a test for other than letters": lambda: of(torch.uint8, 32, 100) - 97 >= 26,
    "a counter that rolls over": lambda: of(torch.uint8, 180, 217, 254, 35).diff(),
    "ticks since the last reading": lambda: of(torch.int16, -32_700) - of(torch.int16, 32_700),
    "a sum of bytes in a byte": lambda: of(torch.uint8, 200, 100).sum(dtype=torch.uint8),
    "a sum of random words": lambda: torch.tensor([7 * 10**18, 10**18, 4 * 10**18]).sum(),
    "a marker out of range": lambda: of(torch.uint8, 255) == -1,
    "random coefficients": lambda: torch.tensor([2**61 + 2]) * torch.tensor([77]),
    "a large odd multiplier": lambda: (of(torch.int32, 77) * 1103515245 + 12345).float(),
    "a byte of a word": lambda: (torch.tensor([70_000]) >> 8).to(torch.uint8),
    "the same bits with a sign": lambda: of(torch.uint8, 200).to(torch.int8),
    "a ramp": lambda: torch.arange(600).bfloat16() / 600,
}


@pytest.mark.parametrize("name", SILENT)
def test_a_wrap_that_is_meant_or_harmless_is_silent(name):
    assert findings_of(lambda: SILENT[name]().tolist()) == []


@pytest.mark.parametrize("name", NOTED)
def test_a_wrap_of_unknown_intent_is_a_note(name):
    assert [f.severity for f in findings_of(lambda: NOTED[name]().tolist())] == ["note"]


@pytest.mark.parametrize(
    "program",
    [
        lambda: bytes(of(torch.uint8, 9, 200, 3).diff().tolist()),
        lambda: torch.Tensor([331_893_745, 83_129_285, 67_499_343]).tolist(),
        lambda: torch.tensor([331_893_745, 83_129_285, 67_499_343]).float().tolist(),
        lambda: torch.ones(301).bfloat16().sum().item(),
    ],
)
def test_where_behaviour_cannot_tell_the_warning_says_so(program):
    [finding] = findings_of(program)
    assert finding.severity == "warning"
    assert "cannot tell" in finding.remarks[-1].text


def test_a_wrap_that_ends_as_nan_is_its_cause():
    def loudness():
        energy = of(torch.int16, 200, 200) ** 2  # culprit
        return energy.float().mean().sqrt().item()

    finding = error_of(loudness)
    assert (finding.code, mark(finding.location)) == ("integer-wraparound", "culprit")


def test_a_wrap_that_ends_as_a_bad_index_is_its_cause():
    def look_up():
        ids = torch.tensor([40_000]).short()  # culprit
        F.embedding(ids.long(), torch.ones(50_000, 1))

    finding = error_of(look_up)
    assert (finding.code, mark(finding.location)) == ("lossy-cast", "culprit")


def test_a_rounded_index_past_the_table_is_blamed_on_its_rounding():
    def look_up():
        timesteps = torch.tensor([999]).bfloat16()  # culprit
        torch.ones(1000)[timesteps.long()]

    finding = error_of(look_up)
    assert (finding.code, mark(finding.location)) == ("lossy-cast", "culprit")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from([torch.int8, torch.int16, torch.int32, torch.int64]), st.data())
def test_a_product_is_reported_exactly_if_python_disagrees(dtype, data):
    info = torch.iinfo(dtype)
    a = data.draw(st.integers(info.min, info.max))
    b = data.draw(st.integers(-3, 3))
    found = findings_of(lambda: (of(dtype, a) * of(dtype, b)).tolist())
    assert bool(found) == (not info.min <= a * b <= info.max)
