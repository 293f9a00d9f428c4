import json
import subprocess
import sys

import msgspec
import pytest
from typer.testing import CliRunner

from kvferry.cli.main import app
from kvferry.simulator.profile import QWEN3_8B_H100

SMALL_WORKLOAD = [
    "--agents",
    "24",
    "--turns",
    "2",
    "--shared",
    "2x1024",
    "--task-tokens",
    "4096",
    "--ramp",
    "1",
]


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_plan(*arguments):
    return CliRunner().invoke(app, ["plan", *arguments])


def read_report(tmp_path):
    return json.loads((tmp_path / "plan.json").read_text())


def test_the_search_recommends_the_fewest_gpus_that_meet_the_slo(tmp_path):
    result = run_plan(*SMALL_WORKLOAD, "--first-token-ms", "400", "--json", "plan.json", "--plot", "plan.png")
    best, trials = read_report(tmp_path)["best"], read_report(tmp_path)["trials"]
    num_gpus = sum(best["layout"].values())
    assert result.exit_code == 0
    assert (
        "use {} GPUs: --prefill {prefill} --decode {decode}".format(num_gpus, **best["layout"])
        in result.stdout
    )
    assert best["summary"]["first_token_ms"]["p90"] <= 400
    assert {trial["meets_goal"] for trial in trials if sum(trial["layout"].values()) == num_gpus - 1} == {
        False
    }
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("slo_arguments", [["--per-token-ms", "1"], ["--first-token-ms", "1", "--gpus", "1"]])
def test_an_unattainable_slo_fails_and_still_writes_the_reports(tmp_path, slo_arguments):
    result = run_plan(
        "--agents", "2", "--turns", "1", *slo_arguments, "--json", "plan.json", "--plot", "plan.svg"
    )
    assert result.exit_code == 1
    assert "No layout" in result.stdout
    assert read_report(tmp_path)["best"] is None
    assert (tmp_path / "plan.svg").exists()


def test_a_trace_is_simulated_with_a_custom_profile(tmp_path):
    lines = [
        {"timestamp": 5000 * i, "input_length": 1500, "output_length": 10, "hash_ids": [0, 1, 2 + i]}
        for i in range(3)
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    profile = msgspec.structs.replace(QWEN3_8B_H100, name="[slow]", step_ms=[(1, 20), (8192, 400)])
    (tmp_path / "slow.json").write_bytes(msgspec.json.encode(profile))
    result = run_plan("--trace", "t.jsonl", "--profile", "slow.json", "--gpus", "1", "--json", "plan.json")
    summary = read_report(tmp_path)["best"]["summary"]
    assert "3 requests, [slow]" in result.stdout
    assert summary["cached_tokens"] == 2 * 1024
    assert summary["per_token_ms"]["p50"] == pytest.approx(20, abs=0.2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus", "0"], "--gpus takes"),
        (["--gpus", ""], "--gpus takes"),
        (["--prefill-share", "1"], "--prefill-share takes"),
        (["--per-token-ms", "inf"], "finite"),
        (["--speed", "2"], "needs --trace"),
        (["--trace", "t.jsonl", "--rounds", "2"], "does not apply"),
        (["--profile", "absent.json"], "Cannot read absent.json"),
        (["--profile", "falling.json"], "rising order"),
        (["--profile", "falling.json", "--json", "falling.json"], "different files"),
        (["--task-tokens", "9000000"], "does not fit"),
        (["--gpus", "1000", "--host-cache-gb", "16000"], "larger block_size"),
        (["--rounds", "100000"], "more than 1,000,000 requests"),
    ],
)
def test_invalid_arguments_are_reported(tmp_path, arguments, message):
    profile = msgspec.to_builtins(QWEN3_8B_H100) | {"step_ms": [[8, 2], [4, 1]]}
    (tmp_path / "falling.json").write_text(json.dumps(profile))
    result = run_plan(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr


def test_the_simulator_does_not_import_torch():
    code = "import sys, kvferry.simulator.search; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
