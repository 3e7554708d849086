"""A real Kubernetes node in namespaces of its own. docs/internals/testing.md says how tests use it."""
