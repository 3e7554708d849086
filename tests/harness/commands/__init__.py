"""Programs that the scripts in tests/ and the harness run, and that no test imports."""
