import pytest

pytest_plugins = ["pytester"]


@pytest.mark.parametrize(
    ("source", "strict_outcomes"),
    [
        ("def test_a(): pytest.skip('NCCL needs a GPU')", {"skipped": 1}),
        ("def test_a(): pytest.skip('needs helm')", {"failed": 1}),
        ("@pytest.mark.skipif(True, reason='needs helm')\ndef test_a(): pass", {"errors": 1}),
        ("pytest.importorskip('a_missing_module')", {"errors": 1}),
    ],
)
def test_only_listed_skips_pass_in_strict_mode(pytester, source, strict_outcomes):
    pytester.makepyfile(f"import pytest\n{source}")
    arguments = "-p", "tests.skip_policy", "--disable-plugin-autoload"
    pytester.runpytest(*arguments).assert_outcomes(skipped=1)
    pytester.runpytest(*arguments, "--strict-skips").assert_outcomes(**strict_outcomes)
