"""What a model is and how the user wants it run: plain data, with no tensors."""
