"""This package loads suspects from files or libraries, and runs them in this process."""
