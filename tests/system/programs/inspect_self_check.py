"""Inspect's own checks of a sandbox, as a pytest suite. It runs in Inspect's environment, and is given the image."""

import os

import pytest
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandfleet.frameworks import SandboxOptions

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def sandbox_env():
    """Not as root, whom no permission stops."""
    provider = registry_find_sandboxenv("sandfleet")
    options = SandboxOptions(image=os.environ["IMAGE"], run_as="nobody", workdir="/tmp")
    environments = await provider.sample_init("self_check", options, {})
    yield environments["default"]
    await provider.sample_cleanup("self_check", options, environments, False)
