"""The paged KV cache, a hybrid model's recurrent state, and the prefix cache of both."""
