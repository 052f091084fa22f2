"""Whether one setting of the engine is faster than another, and what it changes in the output."""
