"""Real services, workers and clients for the tests. docs/internals/testing.md shows their use."""
