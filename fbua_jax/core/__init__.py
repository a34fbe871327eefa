"""What every layer shares: types, budgets, devices and files."""
