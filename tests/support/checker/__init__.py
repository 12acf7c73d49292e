"""A second reading of the scheduling rules, in plain and slow Python. It imports nothing from Apportion."""
