"""Specifications of losses, implementations, cases, options and inputs."""
