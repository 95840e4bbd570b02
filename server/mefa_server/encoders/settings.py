"""Defines the operator's choice of pretrained encoders."""

from dataclasses import dataclass

NO_ENCODER = "none"
# All are fast on two cores and openly licensed. The encoders are designed for use without tuning.
DEFAULT_ENCODERS = {
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "photo": "facebook/dinov2-small",
    "language": "distilbert/distilgpt2",
}
# A later commit to one of these repositories would otherwise change the default fingerprints.
PINNED_REVISIONS = {
    DEFAULT_ENCODERS["text"]: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    DEFAULT_ENCODERS["photo"]: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    DEFAULT_ENCODERS["language"]: "2290a62682d06624634c1f46a6ad5be0f47f38aa",
}


@dataclass(frozen=True)
class EncoderSettings:
    """The model for each kind of record: a hub name, a directory or `NO_ENCODER`.

    A hub name may end in "@REVISION". An empty value selects the default model, if that can be
    loaded.
    """

    text: str = ""
    photo: str = ""
    language: str = ""
