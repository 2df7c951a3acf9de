"""What a trainer asks of an engine between its steps: to sleep, to wake and to take new weights."""
