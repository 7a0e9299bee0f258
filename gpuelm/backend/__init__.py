"""Devices and the few hot operations that each of them tunes. Private."""
