"""Starting Ray, what the machine has, and when a failed runner is replaced."""
