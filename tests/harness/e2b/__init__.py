"""E2B for the tests: a stand-in for the service, and an account on the real one."""
