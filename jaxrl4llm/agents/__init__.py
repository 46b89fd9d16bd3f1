"""Episodes of several turns, with an environment or an outside agent."""
