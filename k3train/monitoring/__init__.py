"""Showing a run: in the terminal and in MLflow. Both read the journals, so neither can hold up a step."""
