"""The SMP-ELM paper's experiments, and the speed of growth. Run ``python -m bench.smp_elm``."""
