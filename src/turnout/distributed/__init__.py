"""The processes that share a model: starting them, their collectives, their one plan, and their end."""
