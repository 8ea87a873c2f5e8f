"""The default method: a second reader that votes with the base."""
