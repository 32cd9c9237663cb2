"""The REPL and terminal output."""
