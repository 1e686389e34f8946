"""The process and the machine that it runs on: their limits, forks and interrupts."""
