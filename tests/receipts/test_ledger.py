import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import msgspec
import pytest

from kvferry.core.errors import StartupError
from kvferry.receipts.cost_report import STATUS_DAMAGED, STATUS_JOINED, build_cost_report
from kvferry.receipts.ledger import LedgerConfig, LedgerWriter, encode_line
from kvferry.receipts.ledger_files import prune_ledger
from kvferry.receipts.reader import LedgerError, LedgerReader
from kvferry.receipts.records import ResponseRecord, RunRecord

RUN = RunRecord(run_id="run", kvferry="0", model="m", tokenizer_sha256="0")
_WRITER = """
import itertools, sys
from concurrent.futures import Future
from kvferry.receipts.ledger import LedgerWriter
from kvferry.receipts.ledger_files import LedgerConfig
from kvferry.receipts.records import ResponseRecord
ledger = LedgerWriter(LedgerConfig(directory=sys.argv[1]), "run", list)
for number in itertools.count():
    assert ledger.append(ResponseRecord(run_id="run", response_id=str(number)), written := Future())
    written.result()
    print(number, flush=True)
"""


def open_ledger(directory, run_id="run", **limits):
    return LedgerWriter(LedgerConfig(directory=str(directory), **limits), run_id, lambda: [RUN])


def make_response(number):
    return ResponseRecord(run_id="run", response_id=str(number), ended_us=number + 1, task_id='\n"é')


def read_response_ids(directory):
    return [
        int(record.response_id) for record in LedgerReader([directory]) if isinstance(record, ResponseRecord)
    ]


def test_acknowledged_records_survive_sigkill(tmp_path):
    with subprocess.Popen([sys.executable, "-c", _WRITER, tmp_path], stdout=subprocess.PIPE) as writer:
        for _ in range(500):
            writer.stdout.readline()
        writer.send_signal(signal.SIGKILL)
        acknowledged = 500 + writer.stdout.read().count(b"\n")
    assert read_response_ids(tmp_path)[:acknowledged] == list(range(acknowledged))


def test_truncated_last_line_is_ignored_and_other_corruption_is_reported(tmp_path):
    file, complete_lines, last_line = (
        tmp_path / "1-a.jsonl",
        encode_line(RUN) + encode_line(make_response(0)),
        encode_line(make_response(1)),
    )
    for length in range(0, len(last_line), 7):
        file.write_bytes(complete_lines + last_line[:length])
        reader = LedgerReader([tmp_path])
        assert (list(reader), reader.damaged_lines) == ([RUN, make_response(0)], [])
    for offset in range(0, len(complete_lines), 7):
        file.write_bytes(
            complete_lines[:offset]
            + bytes([complete_lines[offset] ^ 1])
            + complete_lines[offset + 1 :]
            + last_line
        )
        reader = LedgerReader([tmp_path])
        assert len(list(reader)) < 3 and reader.damaged_lines


def test_writers_share_a_directory_with_one_primary(tmp_path):
    ledgers = [open_ledger(tmp_path) for _ in range(2)]
    for number in range(9):
        ledgers[number % 2].append(make_response(number))
    assert [ledger.is_primary_writer for ledger in ledgers] == [True, False]
    ledgers[0].close()
    ledgers[1].close()
    assert ledgers[1].is_primary_writer
    assert read_response_ids(tmp_path) == list(range(9))
    for file in tmp_path.glob("run/*.jsonl"):
        assert json.loads(file.read_text().split("\n")[0])["version"] == 1
        assert file.stat().st_mode & 0o077 == 0


def test_size_limit_prunes_oldest_files_and_remaining_files_are_self_contained(tmp_path):
    ledger = open_ledger(tmp_path, gb=32 / 2**20)
    for number in range(300):
        ledger.append(make_response(number))
    ledger.close()
    retained_ids = read_response_ids(tmp_path)
    assert 0 < retained_ids[0] < 290 and retained_ids == list(range(retained_ids[0], 300))
    assert sum(file.stat().st_size for file in tmp_path.glob("run/*")) <= 32 << 10
    reader = LedgerReader([tmp_path])
    assert reader.complete_since_us and next(iter(reader)) == RUN


def test_age_limit_prunes_old_runs_except_open_files(tmp_path):
    ledgers = {name: open_ledger(tmp_path, name) for name in ("old", "new", "idle")}
    for name in ("old", "new"):
        ledgers[name].close()
    for file in (*tmp_path.glob("old/*"), *tmp_path.glob("idle/*")):
        os.utime(file, (0, time.time() - 31 * 86400))
    prune_ledger(LedgerConfig(directory=str(tmp_path)))
    assert {directory.name for directory in tmp_path.iterdir()} == {"new", "idle"}
    ledgers["idle"].close()


def test_records_are_buffered_while_disk_is_full_and_drops_are_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("kvferry.receipts.ledger.MAX_PENDING_BYTES", len(encode_line(make_response(0))))
    monkeypatch.setattr("kvferry.receipts.ledger._SYNC_INTERVAL_S", 0.01)
    ledger, write, attempts = open_ledger(tmp_path), os.write, threading.Semaphore(0)

    def write_to_full_disk(file, data):
        write(file, data[:20])
        attempts.release()
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_to_full_disk)
        assert ledger.append(make_response(0)) and ledger.append(make_response(1), written := Future())
        assert not (ledger.append(make_response(2)) or ledger.append(make_response(3)))
        assert all(attempts.acquire(timeout=30) for _ in range(4))
    written.result(30)
    assert "No space left" in caplog.text and ledger.append(make_response(4))
    ledger.close()
    assert read_response_ids(tmp_path) == [0, 1, 4] and len([*tmp_path.glob("run/*.jsonl")]) == 2
    result = build_cost_report(LedgerReader([tmp_path]))
    assert result.status == STATUS_DAMAGED and result.problems[0].startswith("2 records from")
    assert (
        build_cost_report(LedgerReader([tmp_path]), since_us=time.time_ns() // 1000).status != STATUS_DAMAGED
    )


def test_unwritable_directory_fails_startup(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="Cannot write the ledger"):
        open_ledger(tmp_path / "file")


def test_unknown_fields_and_types_are_ignored_but_new_version_is_rejected(tmp_path):
    file, future_record = tmp_path / "1-a.jsonl", {"type": "served", "response_id": "7", "colour": "red"}
    run = msgspec.to_builtins(RUN) | {"site": {"carbon": {}, "power": {"pue": 1, "ups": 1}}}
    file.write_bytes(encode_line(run) + encode_line({"type": "weather"}) + encode_line(future_record))
    assert read_response_ids(tmp_path) == [7]
    file.write_bytes(encode_line({"type": "run", "version": 2}))
    with pytest.raises(LedgerError, match="version 2"):
        read_response_ids(tmp_path)


def is_subset(stored, decoded):
    """Return whether `decoded` contains `stored`. Later releases may add keys."""
    if isinstance(stored, dict):
        return all(is_subset(value, decoded[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return all(is_subset(*pair) for pair in zip(stored, decoded, strict=True))
    return stored == decoded


def test_a_ledger_of_version_1_still_joins_and_every_field_is_read():
    """The sample has every record type and field, with synthetic values. Never regenerate it."""
    file = Path(__file__).with_name("version-1.jsonl")
    result = build_cost_report(LedgerReader([file]), since_us=1)
    assert (result.status, result.device_energy_j.value, result.fabric_bytes.value) == (
        STATUS_JOINED,
        1500,
        3000,
    )
    assert [(task.tenant, task.accepted) for task in result.tasks] == [("t", True), ("u", False)]
    assert result.cost_usd.value == pytest.approx(1500 / 3.6e6 * 1.5 * (1.3 * 0.12 + 1.2 * 0.003) + 3 / 1800)
    for line, record in zip(file.read_text().splitlines(), LedgerReader([file]), strict=True):
        stored = json.loads(line)
        del stored["crc32"]
        assert is_subset(stored, msgspec.to_builtins(record)), line
