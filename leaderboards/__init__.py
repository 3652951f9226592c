"""The committed records, one folder per suite. They ship in the wheel."""
