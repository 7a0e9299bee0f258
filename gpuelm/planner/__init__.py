"""From a shape and a budget to block sizes, what to keep and which solver to use. Private."""
