"""A small BirdCLEF 2022 recipe on synthetic spectrograms, trained alike in both frameworks."""
