"""Importing this module unregisters the slow classifier families. Only a test server may do so."""

from mefa_server.models.families import FAMILIES

# The check of the controls looks these up by name.
KEPT_FAMILIES = {"forest", "shallow_boosting", "lr_l2", "strong_lr"}

for name in FAMILIES.keys() - KEPT_FAMILIES:
    del FAMILIES[name]
