"""Tools for those who develop or install k3train. They are no part of the package."""
