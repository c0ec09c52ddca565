"""The fleet of workers: its members, their health, the state that replicas share, and the placement of jobs."""
