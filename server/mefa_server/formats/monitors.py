"""Defines the attachments of monitors, and of other series of audits that share one `alpha`."""

from dataclasses import dataclass

from mefa_server.serialization import serialized_keys
from mefa_server.stats.arrays import Floats, Ints

# A monitor has these attachments. Each alert is a serialized `Alert`, named by its number.
LEASE_ATTACHMENT = "lease"
ALERT_ATTACHMENT_PREFIX = "alert "
ALERT_ATTACHMENT = ALERT_ATTACHMENT_PREFIX + "{:010}"
# A monitor's audit has this one.
BASELINE_ATTACHMENT = "baseline"
# A fingerprint has one of these for each group of audits, named by a digest of the group's key.
GROUP_ATTACHMENT = "group {:.40}"


@serialized_keys(runner_key="runner_key", stream_key="stream_key", expiry_time="expiry_time")
@dataclass(frozen=True)
class StoredLease:
    """The claim of one `RunRound` stream on a monitor's next round."""

    runner_key: str
    stream_key: str
    expiry_time: float  # in seconds since the Unix epoch


@serialized_keys(ids="ids", replicates="replicates", is_noisy="is_noisy", time="time")
@dataclass(frozen=True)
class Baseline:
    """A suspect's repeated answers to the check queries, from just before an audit onwards."""

    ids: Ints  # the query ids
    replicates: Floats  # [replicate, query, value]
    is_noisy: bool  # whether the monitor has ever seen two consecutive replicates differ
    time: float  # of the first replicate, in seconds since the Unix epoch


@serialized_keys(alpha="alpha", size="size", audit_count="audit_count")
@dataclass
class GroupLedger:
    """The `alpha` that a group of `size` audits shares, and how many of them have been opened."""

    alpha: float
    size: int
    audit_count: int
