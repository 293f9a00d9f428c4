import shutil
import subprocess
import sys

import pytest

from tests.chaos.partition import ISOLATE_COMMAND
from tests.deploy.chart import ROOT
from tests.support.tiny_models import save_tiny_model


def run_trial(directory, *flags):
    if not all(map(shutil.which, ("helm", "nsenter", "ip"))) or subprocess.call([*ISOLATE_COMMAND, "true"]):
        pytest.skip("needs helm, iproute2 and network namespaces")
    model = save_tiny_model(directory / "model")
    subprocess.run(
        [*ISOLATE_COMMAND, sys.executable, "-m", "tests.deploy.trial", model, *flags], cwd=ROOT, check=True
    )


def test_the_charts_commands_and_environment_serve_a_chat(tmp_path):
    run_trial(tmp_path)
