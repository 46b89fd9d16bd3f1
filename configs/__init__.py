"""The shipped recipes, as gin files."""
