"""Server preludes that import modules once, in the process from which every job is forked."""

from tests.support import REPOSITORY_ROOT

_PRELUDE = """
import sys
from multiprocessing import forkserver
sys.path.append({root!r})
set_preload = forkserver.set_forkserver_preload
forkserver.set_forkserver_preload = lambda names, **options: set_preload(
    [*names, *{modules!r}], **options
)
"""


def build_preload_prelude(*modules):
    """Return a `Server` prelude that adds `modules` to the fork server's imports."""
    return _PRELUDE.format(root=str(REPOSITORY_ROOT), modules=modules)


# Without this, each job that uses a pretrained model imports transformers, which takes seconds.
PRELOAD_TRANSFORMERS = build_preload_prelude(
    "transformers.modeling_utils",
    "transformers.models.auto.image_processing_auto",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)
# For jobs that have no `families` option, in tests that do not depend on the families.
FAST_FAMILIES_ONLY = build_preload_prelude("tests.support.fast_families")
