"""Start and monitor worker processes from the command's process, and store their results."""
