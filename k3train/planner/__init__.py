"""Arithmetic on a config: parameters, FLOPs, and which layouts can work. Free of torch."""
