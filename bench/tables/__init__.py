"""The papers' tables and figures, as data. docs/tables.md explains the files."""
