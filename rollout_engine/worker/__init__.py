"""Carries out the scheduler's plans on a device."""
