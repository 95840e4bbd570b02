"""A fleet of endpoints of four protocols, which `mefa monitor` runs while processes are killed."""

import signal
import time
from collections import Counter
from contextlib import ExitStack

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from tests.support.data import make_arrays
from tests.support.http_suspects import V1, V2, build_tensor, decode_v2_rows, serve_http
from tests.support.monitors import Runner, SwitchableSuspect, receive_webhooks, write_fleet_file
from tests.support.servers import Server, wait_until

ALPHA = 1e-4
CHECK_QUERY_COUNT = 32
_TIMEOUT_SECONDS = 240
# Each protocol has a URL's path, options, and functions that decode queries and encode answers.
PROTOCOLS = [
    (V2, {}, decode_v2_rows, lambda values: {"outputs": [build_tensor("p", values)]}),
    (V1, {}, lambda body: body["instances"], lambda values: {"predictions": values}),
    ("/invocations", {}, lambda body: body["inputs"], lambda values: {"predictions": values}),
    ("/score", {"template": {"x": "{{rows}}"}}, lambda body: body["x"], lambda values: values),
]


def serve_suspect(stack, suspect, protocol_index):
    """Serve `suspect` until `stack` closes, and return the fields of its entry in a fleet file."""
    path, options, decode, encode = PROTOCOLS[protocol_index % len(PROTOCOLS)]

    def respond(body, headers):
        try:
            return encode(suspect(np.array(decode(body))).tolist())
        except ConnectionError:
            return 503, {}, {"error": f"needle {body}"}

    url = stack.enter_context(serve_http(respond))
    return {"suspect": url + path, "endpoint": options | {"retries": 0}}


def train_forest(arrays):
    return RandomForestClassifier(20, random_state=0).fit(*arrays)


def check_fleet_through_kills(directory, endpoint_count, kill_count, interval_seconds):
    """Run two runners of one fleet, kill them and the server at random, and check the outcome.

    Meanwhile every second suspect becomes guilty, and every third has an outage.

    Returns:
        Counts of the kills, rounds, audits and alerts.
    """
    rng = np.random.default_rng(0)
    with ExitStack() as stack:
        server = stack.enter_context(Server(directory / "store"))
        client = stack.enter_context(server.create_client())
        dataset = client.seal(make_arrays(2_000, seed=2))
        client.fingerprint(dataset, families=["forest", "tree"], name="model")
        innocent, guilty = train_forest(make_arrays(2_000, seed=3)), train_forest(dataset.release())
        suspects = [SwitchableSuspect(innocent) for _ in range(endpoint_count)]
        settings = {"fingerprint": "model", "alpha": ALPHA, "max_queries": 320}
        entries = [
            {"name": str(index), "every": interval_seconds, **settings}
            | serve_suspect(stack, suspect, index)
            for index, suspect in enumerate(suspects)
        ]
        receiver_rng = np.random.default_rng(1)
        url, received = stack.enter_context(receive_webhooks(lambda: receiver_rng.random() < 0.8))
        path = write_fleet_file(directory / "fleet.toml", entries, url)
        runners = [
            stack.enter_context(Runner(path, server.address, server.token, name=name))
            for name in ("first", "second")
        ]
        start_time, counts = time.monotonic(), Counter()
        wait_until(lambda: len(_list_logged_rounds(runners)) >= endpoint_count, _TIMEOUT_SECONDS)
        switch_steps, outage_steps = rng.integers(kill_count, size=(2, endpoint_count))
        outage_length = 1 + kill_count // 10
        for step in range(kill_count + 1):
            for index, suspect in enumerate(suspects):
                is_guilty = index % 2 and step > switch_steps[index]
                is_down = (
                    step < kill_count
                    and index % 3 == 0
                    and 0 <= step - outage_steps[index] < outage_length
                )
                suspect.model = None if is_down else guilty if is_guilty else innocent
            if step < kill_count:
                _wait_for_progress(suspects, runners)
                victim = [server, *runners][step % 3]
                counts["server kills" if victim is server else "runner kills"] += 1
                victim.kill()
                victim.start()

        def has_settled():
            time.sleep(0.5)
            return all(
                each.verdict == ("TRAINED" if int(each.name) % 2 else "NO_EVIDENCE")
                and each.message.current_audit_id == each.audit_id
                and not (each.failure or each.message.pending_alert_count)
                for each in client.list_monitors()
            )

        wait_until(has_settled, _TIMEOUT_SECONDS)
        for runner in runners:
            runner.process.terminate()
            assert runner.process.wait(_TIMEOUT_SECONDS) in (0, -signal.SIGTERM)  # if starting
        monitors = list(client.list_monitors())
        _check_rounds(monitors, runners, (time.monotonic() - start_time) / interval_seconds + 1)
        _check_ledgers(monitors, list(client.list_audits()))
        _check_alerts(monitors, received)
        counts["rounds"] = sum(each.round_count for each in monitors)
        counts["audits"] = sum(each.audit_count for each in monitors)
        counts["alerts"] = sum(each.message.alert_count for each in monitors)
        counts["failed attempts"] = sum(each.message.failure_count for each in monitors)
        counts["duplicate deliveries"] = len(received) - counts["alerts"]
        disclosed_count = client.get_dataset(dataset).disclosed_records
        _check_unchanged_round(client, suspects, path, server)
        assert client.get_dataset(dataset).disclosed_records == disclosed_count
    return counts


def _list_logged_rounds(runners):
    events = (each for runner in runners for each in runner.list_events("verdict", "unchanged"))
    return [(each["monitor"], each["round"]) for each in events]


def _wait_for_progress(suspects, runners):
    """Wait until more rounds have ended, and then for a query, so that a kill interrupts one."""

    def has_enough_rounds():
        time.sleep(0.2)
        return len(_list_logged_rounds(runners)) >= min_round_count

    min_round_count = len(_list_logged_rounds(runners)) + 1 + len(suspects) // 10
    wait_until(has_enough_rounds, _TIMEOUT_SECONDS)
    initial_count = sum(each.query_count for each in suspects)
    wait_until(lambda: sum(each.query_count for each in suspects) > initial_count, _TIMEOUT_SECONDS)


def _check_rounds(monitors, runners, max_round_count):
    assert max(Counter(_list_logged_rounds(runners)).values()) == 1
    assert all(0 < each.round_count <= max_round_count for each in monitors)


def _check_ledgers(monitors, audits):
    for monitor in monitors:
        alphas = [each.alpha for each in audits if each.message.monitor_id == monitor.id]
        assert (len(alphas), sum(alphas)) == (monitor.audit_count, monitor.spent_alpha)
        # There is at most one audit of each model.
        assert 1 <= monitor.audit_count <= 1 + int(monitor.name) % 2


def _check_alerts(monitors, received):
    payloads = dict(received)
    assert all(payload == payloads[webhook_id] for webhook_id, payload in received)
    assert "needle" not in str(payloads)
    for monitor in monitors:
        data = [
            each["data"] for each in payloads.values() if each["data"]["monitor"] == monitor.name
        ]
        numbers = sorted(each["number"] for each in data)
        assert numbers == list(range(1, monitor.message.alert_count + 1))
        convictions = [each["audit_id"] for each in data if each.get("verdict") == "TRAINED"]
        assert convictions[:1] == list(filter(None, [monitor.convicting_audit_id]))


def _check_unchanged_round(client, suspects, path, server):
    def count_rounds():
        return {int(each.name): each.round_count for each in client.list_monitors()}

    initial_counts = count_rounds()
    for suspect in suspects:
        suspect.query_count = 0
    while any(count == initial_counts[index] for index, count in count_rounds().items()):
        with Runner(path, server.address, server.token, "--once") as runner:
            assert runner.process.wait(_TIMEOUT_SECONDS) == 10  # TRAINED
    for index, count in count_rounds().items():
        assert suspects[index].query_count == CHECK_QUERY_COUNT * (count - initial_counts[index])
