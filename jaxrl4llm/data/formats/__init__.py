"""A reader for each kind of source. Each yields numbered rows as it meets them."""
