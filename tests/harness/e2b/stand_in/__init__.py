"""A stand-in for E2B: its API and its sandboxes' envd on one loopback port. Needs root and the standard library."""
