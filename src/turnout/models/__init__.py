"""The decoder, the vision tower and their loader. A model asks for ops, and never about hardware."""
