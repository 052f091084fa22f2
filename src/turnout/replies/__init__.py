"""From sampled tokens to what users read: text, stop strings and the output types."""
