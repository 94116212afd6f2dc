"""What the samplers of all back ends share: their inputs, outputs and noise."""
