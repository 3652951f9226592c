"""The evaluator: it runs attacks, judges what they propose, and audits the result."""
