"""Random programs on pools of real workers, under random faults."""
