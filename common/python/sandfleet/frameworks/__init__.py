"""Plug-ins for evaluation harnesses. Each module needs the package's extra for its framework."""

from ._sandbox import FleetError, SandboxOptions

__all__ = ["FleetError", "SandboxOptions"]
