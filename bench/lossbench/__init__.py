"""Check sigmoid losses against an exact reference, time them and write the reports."""

__version__ = "0.3.0"
