"""Interleaved time and memory measurements. docs/method.md explains the method."""
