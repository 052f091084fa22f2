"""A mixture of experts, with weights of any format."""
