"""A run that learns from logged data: it has no env runner, counts updates, and needs an env only to evaluate in."""
