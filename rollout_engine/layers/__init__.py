"""The parts that models are built from, written once over the `Operations` protocol."""
