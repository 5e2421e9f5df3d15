"""The ranks' side of ``k3 doctor --cluster``: links, layouts and a resume, on the hardware that they were given."""
