"""The registry of methods, which build a fingerprint and test its answers.

Each method is a package here, with a `Method` and a `job` module that trains its models.
"""

from mefa_server.methods.base import Method
from mefa_server.methods.calibrated import CalibratedMethod
from mefa_server.methods.ownership import OwnershipMethod
from mefa_server.methods.paper import PaperMethod

METHODS: dict[int, Method] = {
    each.number: each for each in (CalibratedMethod(), PaperMethod(), OwnershipMethod())
}
