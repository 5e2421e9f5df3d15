"""The ``k3`` command. Each command parses, calls one function and prints, and imports only what it needs."""
