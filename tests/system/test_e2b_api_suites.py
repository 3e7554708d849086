"""Other projects' conformance suites, unchanged, on their own backends for E2B."""

import pytest

from harness.frameworks import LANGCHAIN, PYDANTIC_AI
from harness.machine import ROOT

PROGRAMS = ROOT / "tests/system/programs"


@pytest.mark.timeout(900)
def test_langchains_sandbox_suite(e2b_gateway, tmp_path):
    suite = LANGCHAIN.pytest(
        PROGRAMS / "langchain_suite.py", "--asyncio-mode=auto", cwd=tmp_path, env=e2b_gateway.env()
    )
    assert (suite.failed, suite.skipped) == ({}, {}), suite.output
    assert len(suite.passed) == 86  # With the suite's check that none of its tests was overridden.


@pytest.mark.timeout(900)
def test_pydantic_ais_workspace_suite(e2b_gateway, tmp_path):
    """One test expects that a file of mode 000 cannot be read. E2B's file calls have root's rights, so ours do too."""
    suite = PYDANTIC_AI.pytest(PROGRAMS / "pydantic_ai_suite.py", cwd=tmp_path, env=e2b_gateway.env())
    assert list(suite.failed) == ["test_permission_denied_uses_builtin_error"], suite.output
    assert "DID NOT RAISE" in suite.failed["test_permission_denied_uses_builtin_error"]
    assert list(suite.skipped.values()) == ["backend does not implement SupportsRealpath"]
    assert len(suite.passed) == 46
