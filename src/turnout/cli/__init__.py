"""The commands: arguments in, text out. PyTorch is imported only once a command runs."""
