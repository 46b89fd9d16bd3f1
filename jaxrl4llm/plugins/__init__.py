"""Methods that change what is sampled, and so are more than a stage of an algorithm."""
