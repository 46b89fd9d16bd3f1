"""Examples: where they come from, how they are checked, and the order in which a run meets them."""
