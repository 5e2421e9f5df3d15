"""What hangs off the step loop to notice trouble. None of it changes a result."""
