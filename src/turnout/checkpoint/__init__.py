"""A model's files, in a local folder or on the Hugging Face Hub."""
