"""One model on several devices, and several copies of it."""
