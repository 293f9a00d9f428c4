"""A pytest plugin: under `--strict-skips`, a skip fails unless only a GPU could avoid it."""

import pytest

ALLOWED_SKIP_REASONS = {
    "Gluon kernels have no interpreter",
    "NCCL needs a GPU",
    "Triton's interpreter has no bfloat16 arithmetic",
    "needs cuBLAS, or the GPU's rounding to FP8",
    "only a GPU starts a kernel before the last has ended",
    "the interpreter takes seconds for each type",
    "too slow for the interpreter",
}


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="Fail a skip whose reason is not allowed.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return reject_unlisted_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return reject_unlisted_skip(collector.config, (yield))


def reject_unlisted_skip(config, report):
    if report.skipped and config.getoption("--strict-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in ALLOWED_SKIP_REASONS:
            report.outcome = "failed"
            report.longrepr = f"The skip reason {reason!r} is not in ALLOWED_SKIP_REASONS of {__file__}."
    return report
