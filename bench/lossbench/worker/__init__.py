"""Code that runs in a worker process, which imports a framework."""
