"""The operations that models are written in (`protocol`), and the back ends that provide them."""
