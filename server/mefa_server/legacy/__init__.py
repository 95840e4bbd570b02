"""The code that reads what earlier releases stored, and migrates it to the current format."""
