"""LangChain's conformance suite for sandboxes, on its own E2B backend. test_e2b_api_suites.py runs it."""

import pytest
from e2b import Sandbox
from langchain_e2b import E2BSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests


class TestSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Sandbox.create(timeout=3600, request_timeout=150) as sandbox:
            # Two tests run `python`, which E2B's own image has and Debian calls python3.
            sandbox.commands.run("ln -s /usr/bin/python3 /usr/local/bin/python", user="root")
            yield E2BSandbox(sandbox=sandbox)
