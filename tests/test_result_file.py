import contextlib
import random
import struct

import pytest

from autotune.runner.journal import Journal
from autotune.runner.protocol import MAX_BYTES, ProtocolError, Reader, Writer
from autotune.runner.records import Attempt, Blob, Outcome, Progress, Ranked, Trial

REQUEST = bytes(range(16))
TRIAL = Trial(scope="g0", config={"tile": [8, None]}, description="8 × 8", time_us=1.5)  # noqa: RUF001
RECORDS = [
    Attempt(id=TRIAL.id, candidate=TRIAL),
    TRIAL,
    Progress(phase="racing", fraction=0.5),
    Outcome(solutions=[Ranked(is_default=True, time_us=2, spread_us=0, speedup=1, config=[None])]),
    Blob(name="k", data=b"\0\xff\0"),
]


def frames(records=RECORDS, raw=None):
    parts = []
    writer = Writer(parts.append, REQUEST)
    for record in records:
        writer.add(record)
    if raw:
        writer._frame(*raw)
    writer.end()
    return parts


def accepted(data):
    reader = Reader(REQUEST)
    with contextlib.suppress(ProtocolError):
        list(reader.feed(data))
        return reader.ended
    return False


def test_records_arrive_whole_however_the_file_grows():
    reader = Reader(REQUEST)
    assert [record for byte in b"".join(frames()) for record in reader.feed(bytes([byte]))] == RECORDS
    assert reader.ended


def test_no_cut_flip_or_addition_is_accepted():
    data = b"".join(frames())
    assert accepted(data)
    assert not accepted(data + b"\0")
    for at in range(len(data)):
        assert not accepted(data[:at])
        assert not accepted(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])


def test_records_cannot_be_lost_repeated_or_swapped():
    header, first, second, *rest = frames()
    for middle in ([first], [first, first, second], [second, first]):
        assert not accepted(b"".join([header, *middle, *rest]))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"hello, this is not a result file", "magic"),
        (b"ATRS\x63\0" + REQUEST, "version 99"),
        (b"ATRS\1\0" + bytes(16), "another request"),
        (frames()[0] + struct.pack("<BII", 2, MAX_BYTES + 1, 0), "limit of 16 MiB"),
        (b"".join(frames(raw=(9, b""))), "unknown kind"),
        (b"".join(frames(raw=(0, b"\1\0\0\0"))), "does not count"),
        (b"".join(frames(raw=(2, b"[" * 100_000))), "not a valid trial"),
        (b"".join(frames(raw=(1, b'{"seconds": NaN}'))), "not a valid attempt"),
        (b"".join(frames(raw=(5, b"no name"))), "not a valid blob"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(data, words):
    with pytest.raises(ProtocolError, match=words):
        list(Reader(REQUEST).feed(data))


def test_fuzzed_payloads_under_right_checksums_raise_only_our_error():
    dice = random.Random(0)
    payloads = [(frame[0], frame[9:]) for frame in frames()[1:]]
    verdicts = set()
    for _ in range(3000):
        kind, payload = dice.choice(payloads)
        at = dice.randrange(len(payload))
        splice = dice.choice([dice.randbytes(2), b"", b"-", b"1e999", b"null", b'"', b"[", b"\\ud800"])
        mutant = payload[:at] + splice + payload[at + dice.randrange(3) :]
        verdicts.add(accepted(b"".join(frames([], raw=(dice.choice([kind, dice.randrange(8)]), mutant)))))
    assert verdicts == {True, False}


def test_a_journal_gives_back_what_is_whole_and_its_own(tmp_path):
    path = tmp_path / "key.resume"
    journal = Journal(path, "version 1")
    raced = TRIAL.model_copy(update={"scope": "program"})
    for trial in (TRIAL, raced, TRIAL):
        journal.add(trial)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert Journal(path, "version 1").trials == [TRIAL]
    assert Journal(path, "version 1").trials == [TRIAL]
    assert Journal(path, "version 2").trials == []
