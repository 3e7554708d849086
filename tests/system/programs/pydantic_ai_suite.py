"""Pydantic AI's conformance suite for workspaces, on its own E2B backend. test_e2b_api_suites.py runs it."""

import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite
from pydantic_ai_harness.e2b_sandbox import E2BSandboxBackend


async def kill(backend):
    await (await backend.get_sandbox()).kill()


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


class TestWorkspace(WorkspaceBackendSuite):
    @pytest.fixture(scope="class")
    async def backend(self):
        backend = E2BSandboxBackend()
        yield backend
        await kill(backend)

    @pytest.fixture
    async def fresh_backend(self):
        made = []
        yield lambda: made.append(E2BSandboxBackend()) or made[-1]
        for backend in made:
            await kill(backend)

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: E2BSandboxBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return kill
