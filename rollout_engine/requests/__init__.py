"""A call in flight: its sequences, and how they become its result."""
