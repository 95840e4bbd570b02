"""The pool of records that a fingerprint is built from, and its model inputs."""
