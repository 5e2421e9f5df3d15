"""The results of commands as text for the terminal."""
