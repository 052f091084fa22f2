"""One token from each row of logits."""
