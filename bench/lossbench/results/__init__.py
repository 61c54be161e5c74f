"""Result records, their files, and statistics computed from them."""
