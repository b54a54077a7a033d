"""Settings, budgets and the checks made before start-up."""
