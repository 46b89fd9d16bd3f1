"""The built-in tasks. A generator yields the rows of one split, and no row is in both."""
