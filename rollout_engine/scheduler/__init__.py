"""Decides what each step computes. Works on integers and never touches a device."""
