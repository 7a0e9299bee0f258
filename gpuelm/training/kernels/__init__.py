"""Nodes on training rows under the kernel norm: the kernel ELM, and AutoELM's committee."""
