"""Users' own Python functions, declared on the same mechanism as the built-in ones."""
