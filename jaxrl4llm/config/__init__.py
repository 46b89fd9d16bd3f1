"""Gin builds a `Run` here, and then gets out of the way. No other package imports it."""
