"""Grammars that constrain a reply, and their token masks."""
