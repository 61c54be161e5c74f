"""Reference values, and grading against them."""
