"""Logging into a pipe that is read late, or never."""

import json
import logging
import os
import subprocess
import sys

import pytest

from kvferry.core import logs
from kvferry.core.log_writer import LogWriter


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_a_process_whose_log_is_never_read_runs_and_exits(log_format):
    program = (
        "import logging, warnings; from kvferry.core import logs; logs.configure_logging()\n"
        "for index in range(2000): logging.error('%s', 'x' * 500)\n"
        "warnings.warn('a warning'); logs.print_status('Stopped'); print('finished')"
    )
    read_end, write_end = os.pipe()
    with open(read_end, "rb"), open(write_end, "wb") as pipe:
        environment = os.environ | {logs.LOG_FORMAT_ENV_VAR: log_format}
        output = subprocess.check_output(
            [sys.executable, "-c", program], stderr=pipe, env=environment, timeout=60
        )
    assert output == b"finished\n"


@pytest.mark.parametrize("exit_statement", ["", "logs.flush_and_exit(0)"])
def test_buffered_lines_are_written_before_exit(exit_statement):
    program = (
        "import logging; from kvferry.core import logs; logs.configure_logging()\n"
        f"for index in range(2000): logging.error('%d', index)\n{exit_statement}"
    )
    environment = os.environ | {logs.LOG_FORMAT_ENV_VAR: "json"}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    assert [int(json.loads(line)["message"]) for line in result.stderr.splitlines()] == list(range(2000))


@pytest.mark.parametrize("is_blocking", [True, False])
def test_each_line_is_written_whole_and_in_order_or_counted_as_dropped(is_blocking):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, is_blocking)
    with open(read_end) as pipe, open(write_end, "wb"):
        writer = LogWriter(write_end, lambda line_count: f"dropped {line_count}", max_bytes=20_000)
        for index in range(1000):
            writer.write_line(f"{index} {'x' * 300}")
        next_index = dropped_count = 0
        while next_index < 1000:
            first_word, second_word = pipe.readline().split()
            if first_word == "dropped":
                dropped_count += int(second_word)
                next_index += int(second_word)
            else:
                assert (int(first_word), second_word) == (next_index, "x" * 300)
                next_index += 1
        assert next_index == 1000 and dropped_count > 500


def test_a_line_has_the_request_id_of_its_caller(tmp_path):
    with (tmp_path / "log").open("w") as file:
        handler = logs.NonBlockingHandler(file.fileno(), logs.JsonFormatter())
        logs.create_request_context("response-1").run(handler.handle, logging.makeLogRecord({"msg": "text"}))
        handler.flush()
    assert json.loads((tmp_path / "log").read_text())["request_id"] == "response-1"
