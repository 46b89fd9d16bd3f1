"""The records, protocols and errors through which the other layers meet."""
