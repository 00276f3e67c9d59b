"""Machines, nodes and a stand-in internet for the end-to-end tests. See docs/testing.md."""
