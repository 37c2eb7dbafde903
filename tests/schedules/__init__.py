"""The recovery state machine against make-believe tasks, in seeded orders of events."""
