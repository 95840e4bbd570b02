"""The wording, tables and plots of an audit's HTML report."""

import base64
import hashlib
import re
import zipfile
from html.parser import HTMLParser
from importlib import metadata

import numpy as np
import pytest

import mefa
from mefa_server.audits.report_data import OddsScale
from tests.support.data import FAMILIES, make_customers, train_model
from tests.support.released.stores import FORMAT_2_ARCHIVE, FORMAT_2_EXPECTED, get_stored_id
from tests.support.servers import Server, run_cli

pytestmark = pytest.mark.slow

CONVICTION_SENTENCE = (
    "The model's answers depend on the released records, by training or by looking them up."
)


class ReportPage(HTMLParser):
    """The text, table rows and plot labels of an HTML report."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.plots, self._cells, self._row, self._parts = set(), [], [], None, []
        self.feed(html)
        self.text = collapse_whitespace("".join(self._parts))
        self.rows = [[collapse_whitespace(cell) for cell in row] for row in self._cells]
        self.title, _, rest = self.text.partition(" \0 ")
        self.opening = rest.partition(" \0 ")[0]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "section":
            self._parts.append(" \0 ")
        elif tag == "tr":
            self._row = []
            self._cells.append(self._row)
        elif tag in ("th", "td"):
            self._row.append("")
        elif tag == "img":
            svg = base64.b64decode(dict(attributes)["src"].partition(",")[2]).decode()
            self.plots.append(re.findall("<!-- (.*) -->", svg))

    def handle_endtag(self, tag):
        if tag == "section":
            self._parts.append(" \0 ")
        elif tag == "table":
            self._row = None

    def handle_data(self, data):
        self._parts.append(data)
        if self._row:
            self._row[-1] += data

    def __getitem__(self, heading):
        """Return the second cell of the first row whose first cell starts with `heading`."""
        return next((row[1] for row in self.rows if row[0].startswith(heading)), "")

    def count(self, heading):
        return int(self[heading].replace(",", "") or 0)


def collapse_whitespace(text):
    return " ".join(text.split())


@pytest.fixture
def read_report(tmp_path):
    """A function that parses an audit's report and asserts the invariants of every report."""

    def parse_and_check(audit, **parties):
        page = ReportPage(audit.save_report(tmp_path / "report.html", **parties).read_text())
        assert not re.search(r"\bp ?[=<]|p-value|\de-\d|alpha|lr_l2|forest|control", page.opening)
        assert not re.search(r"[a-z][.,][A-Z]", page.opening)
        assert page["Verdict"].startswith(f"{audit.verdict.name}, after {audit.queries:,} queries")
        parts = [row for row in page.rows if row[0].startswith(("Scored", "Refused", "Not scored"))]
        assert sum(page.count(row[0]) for row in parts) == page.count("All") == audit.queries
        scored = [page.count(row[0]) for row in parts if row[0].startswith("Scored")]
        assert sum(scored) == audit.message.result.looks[-1].scored
        if scored:
            legend = re.findall(r"\(([\d,]+)\)", " ".join(page.plots[1]))
            assert legend == [f"{each:,}" for each in scored]
        for note in audit.message.result.notes:
            assert note in page.text
        return page

    return parse_and_check


@pytest.fixture(scope="module")
def conviction(client, fingerprint, guilty):
    return client.audit(fingerprint, guilty)


def test_a_conviction_report_opens_with_the_finding(conviction, read_report):
    page = read_report(conviction)
    assert page.title.startswith("Audit report")
    assert page.opening.startswith(CONVICTION_SENTENCE)
    assert "at most 1 in 1,000 audits" in page.opening
    assert "only a list of the released values of one column" in page.opening
    assert "standard: 1 in 1,000" in page.plots[0]
    scores = [row[2] for row in page.rows if row[0].startswith("Scored")]
    assert scores == [f"{conviction.inference_score:.2f}", f"{conviction.control_score:.2f}"]


def test_the_report_states_its_limitations(client, dataset, fingerprint, conviction, read_report):
    page = read_report(conviction)
    others = client.get_dataset(dataset).message.audits - 1
    for expected in (dataset.commitment, "proves the arithmetic", f"{others} other audit"):
        assert expected in page.text
    assert page["The fingerprint"][:64] == fingerprint.message.commitment
    assert page["The plan"][:64] == conviction.plan_digest
    assert "the columns that were sent, and the label that the answers were compared" in page.text
    assert page["Columns sent"] == "“a”, “b”, “c”, “d”, “e”, “visits”, “region” and “active”"
    assert "predicts" not in page.text.lower()


def test_the_parties_are_marked_as_stated_by_the_owner(server, conviction, read_report):
    page = read_report(conviction, owner="Example Data Ltd", auditor=" Example LLP ")
    assert page["Owner"] == "Example Data Ltd (as stated by the owner)"
    assert page["Auditor"] == "Example LLP (as stated by the owner)"
    assert page["Owner's account"].startswith("default")
    assert page["Answers relayed by"].startswith("The owner, who can know which records")
    assert f"an owner's token ({server.token.split('_')[1]})" in page["Answers relayed by"]
    assert page["Software"].startswith(f"MeFA {metadata.version('mefa')} ")
    assert page["Data"].startswith("customers, version 1: 2,700 records")
    assert read_report(conviction)["Owner"] == "not stated"
    for name in ("x" * 100_000, 7):
        with pytest.raises(mefa.InvalidInputError):
            read_report(conviction, owner=name)


def test_an_auditors_token_is_named(server, client, fingerprint, guilty, read_report):
    token = server.create_tenant_token("default", "auditor")
    with server.create_client(token=token) as auditor:
        audit = auditor.audit(fingerprint.id, guilty)
    relayed = read_report(client.get_audit(audit.id))["Answers relayed by"]
    assert relayed.startswith(f"The holder of an auditor's token ({token.split('_')[1]})")


def test_the_report_and_evidence_commands_accept_the_parties(server, conviction, tmp_path):
    env = {"MEFA_SERVER": server.address, "MEFA_TOKEN": server.token}
    names = ("--owner", "Example Data Ltd", "--auditor", "Example LLP")
    run_cli("report", conviction.id, tmp_path / "r.html", *names, env=env)
    run_cli("evidence", conviction.id, tmp_path / "e.zip", "--disclose-controls", *names, env=env)
    for file in (tmp_path / "r.html", zipfile.Path(tmp_path / "e.zip", "report.html")):
        page = ReportPage(file.read_text(encoding="utf-8"))
        assert page["Owner"].startswith("Example Data Ltd")
        assert page["Auditor"].startswith("Example LLP")


def test_continuing_after_a_conviction_is_explained(client, fingerprint, guilty, read_report):
    audit = client.audit(fingerprint, guilty, stop_early=False)
    queries_to_convict = next(
        look.queries for look in audit.message.result.looks if look.p_value <= 0.001
    )
    page = read_report(audit)
    assert (
        f"It met the standard after {queries_to_convict} queries; the audit went on to 1,000"
        in page.text
    )
    assert audit.p_value < 1e-12
    assert "this high in at most 1 in 1 trillion audits" in page.text
    assert "1 in 1 trillion" in page.plots[0]


def test_a_near_miss_is_reported_as_such(client, fingerprint, guilty, innocent, read_report):
    audit = client.audit(fingerprint, guilty, alpha=1e-15, max_queries=32)
    while audit.p_value >= 0.05:  # one look at a time, so that it never reaches alpha
        audit = client.audit(fingerprint, guilty, resume=audit, max_queries=audit.queries * 4 // 3)
    assert (audit.verdict, audit.p_value < 0.05) == ("NO_EVIDENCE", True)
    page = read_report(audit)
    assert page.opening.startswith("There is no finding, but this was a near miss.")
    assert f"in at most {OddsScale(1e-15).format_odds(audit.p_value)} audits" in page.opening
    assert "standard: 1 in 1 quadrillion" in page.plots[0]
    audit = client.audit(fingerprint, innocent, max_queries=100)
    is_near = min(audit.p_value, audit.message.result.difference_p_value) <= 0.05
    opening = read_report(audit).opening
    assert ("near miss" in opening, "found no evidence" in opening) == (is_near, not is_near)


def test_a_difference_in_treatment_gets_both_explanations(
    client, dataset, fingerprint, innocent, read_report
):
    released = set(dataset.release()[["a", "b"]].itertuples(index=False))
    refused = []

    def predict_with_opt_out(rows):
        is_known = [each in released for each in rows[["a", "b"]].itertuples(index=False)]
        refused.extend(is_known)
        answers = zip(is_known, innocent.predict_proba(rows), strict=True)
        return [None if known else answer for known, answer in answers]

    audit = client.audit(fingerprint, predict_with_opt_out, max_queries=200)
    page = read_report(audit)
    assert audit.verdict == "SUSPECTED"
    for expected in ("does not show that it was trained", "honours an opt-out", "a filter hides"):
        assert expected in page.opening
    assert "evidence of different treatment" in page.plots[0]
    phrase = OddsScale(0.001).format_odds(audit.message.result.difference_p_value)
    assert f"this high in at most {phrase} audits" in page.text
    assert 0 < page.count("Refused by the model: released") <= sum(refused)
    assert page.count("Refused by the model: withheld") == page.count("Scored: released") == 0


def test_an_unfinished_audit_has_no_verdict(client, fingerprint, innocent, read_report):
    sent_rows = []

    def predict_until_outage(rows):
        sent_rows.extend(range(len(rows)))
        assert len(sent_rows) < 150
        return innocent.predict_proba(rows)

    with pytest.raises(mefa.MefaError):
        client.audit(fingerprint, predict_until_outage, name="goes down")
    [audit] = [each for each in client.list_audits() if each.suspect == "goes down"]
    opening = read_report(audit).opening
    assert opening.startswith("The audit is not finished, and has no verdict.")
    assert f"{audit.message.unanswered} queries within its budget" in opening


@pytest.mark.parametrize(
    ("random_split", "verdict", "phrase"),
    [
        (True, "TRAINED", "rests on the owner's declaration"),
        (False, "SUSPECTED", "did not declare that they were chosen at random"),
        (None, "SUSPECTED", "No records were withheld"),
    ],
)
def test_the_opening_states_the_limitation_of_its_basis(
    owner, read_report, random_split, verdict, phrase
):
    frame = make_customers(1_500, 31)
    split = (
        {} if random_split is None else {"controls": frame[1_200:], "random_split": random_split}
    )
    dataset = owner.register(frame[:1_200], label="plan", **split)
    audit = owner.audit(owner.fingerprint(dataset, families=FAMILIES), train_model(frame[:1_200]))
    opening = read_report(audit).opening
    assert audit.verdict == verdict
    assert phrase in opening
    assert opening.startswith(
        CONVICTION_SENTENCE if verdict == "TRAINED" else "There are signs that"
    )


def test_previously_queried_members_give_at_most_suspected(owner, read_report):
    frame = make_customers(1_500, 36)
    members, thief = frame[:1_200], train_model(frame[:1_200])
    owner.audit(owner.fingerprint(owner.register(members, label="plan"), families=["tree"]), thief)
    dataset = owner.register(members, controls=frame[1_200:], label="plan", random_split=True)
    audit = owner.audit(owner.fingerprint(dataset, families=FAMILIES), thief)
    assert (audit.verdict, audit.basis) == ("SUSPECTED", "SHOWN_MEMBERS")
    assert "A service that merely remembers its queries" in read_report(audit).opening


def test_the_papers_threshold_is_plotted(owner, read_report):
    dataset = owner.seal(make_customers(1_500, 32), label="plan")
    fingerprint = owner.fingerprint(
        dataset, method="paper", families=["forest"], settings_per_family=2
    )
    audit = owner.audit(fingerprint, train_model(dataset.release()))
    page = read_report(audit)
    assert "An innocent model that is simply confident gets the same result" in page.opening
    assert f"threshold: {fingerprint.message.threshold:.2f}" in page.plots[0]
    assert f"The average ended at {audit.inference_score:.2f}." in page.text


def test_a_trace_lists_the_named_recipients_deliveries(owner, innocent, read_report, tmp_path):
    frame = make_customers(4_200, 33)
    first = owner.seal(frame[:4_000], label="plan", name="customers")
    first.release(recipient="acme")
    sent = first.save_release(tmp_path / "bolt.csv", recipient="bolt").read_bytes()
    second = owner.seal(frame, name="customers")
    copies = [second.release(recipient="BOLT") for _ in range(9)]
    other = owner.seal(make_customers(300, 34), label="plan", name="other", new_records=True)
    other.release(recipient="bolt")
    fingerprint = owner.fingerprint(second, families=FAMILIES)

    trace = owner.trace(fingerprint, train_model(copies[0]), max_queries=2_500, alpha=1e-5)
    assert f"in the likeliest copy {trace.inference_score:.3f}, not in it" in trace._repr_html_()
    page = read_report(trace)
    assert page.title.startswith("Trace report")
    assert page.opening.startswith("The model's answers depend on the records in the copy made for")
    assert "“bolt”" in page.opening
    assert "acme" not in page.opening
    assert "The copy made for “bolt” The " in page.text  # the histogram's heading
    rows = [row[1:] for row in page.rows if "UTC" in row[0]]
    records, digest = sent.count(b"\n") - 1, hashlib.sha256(sent).hexdigest()
    assert rows[0] == ["customers, version 1", f"{records:,}", digest]
    assert [row[:2] for row in rows[1:]] == [["customers, version 2", f"{len(copies[0]):,}"]] * 7
    assert "Not shown: 2 later deliveries." in page.text

    page = read_report(owner.trace(fingerprint, innocent, max_queries=200, alpha=1e-5))
    assert page.title.startswith("Trace report")
    assert page.opening.startswith("No recipient is named")
    assert "The trace does not name it." in page.text


def test_audits_by_the_first_release_keep_their_verdicts(read_report, tmp_path):
    with zipfile.ZipFile(FORMAT_2_ARCHIVE) as archive:
        archive.extractall(tmp_path)
    with (
        Server(tmp_path / "store", "--authentication-only", backends={}) as server,
        mefa.Client(server.address, token=FORMAT_2_EXPECTED["token"]) as client,
    ):
        server.final_checks = ()  # tests/migration verifies the audits of this store
        pages = {
            name: read_report(client.get_audit(get_stored_id("audits", name)))
            for name in ("convicted", "trace", "ownership")
        }
    for page in pages.values():
        assert "judged by the rules of MeFA 0.1.0" in page.opening
        assert page["Answers relayed by"].startswith("Not recorded.")
    assert pages["convicted"]["Verdict"].startswith("TRAINED")
    assert "knew the released records worse or refused them" in pages["convicted"].opening
    assert "No delivery to this recipient is recorded." in pages["trace"].text
    assert "resemble those of the owner's own model" in pages["ownership"].opening


def test_masked_columns_are_shown(owner, read_report):
    towns = np.where(np.arange(600) % 3, "city", [f"village {n // 6}" for n in range(600)])
    dataset = owner.seal(make_customers(600, 35).assign(town=towns), label="plan")
    fingerprint = owner.fingerprint(dataset, families=["tree"])
    audit = owner.audit(fingerprint, lambda rows: ["gold"] * len(rows), probes=False)
    [mask] = fingerprint.message.masks
    assert (
        f"In “town”: “{mask.stand_in}”, for {mask.records} of" in read_report(audit)["Rare values"]
    )


def test_markup_in_names_is_escaped(owner, tmp_path):
    markup = '</td><script>alert(1)</script>$\\frac{$"><iframe src=x>{{7*7}}'
    frame = make_customers(300, 0).rename(columns={"a": markup}).replace({"gold": markup})
    dataset = owner.seal(frame, label="plan", name=markup)
    dataset.release(recipient=markup)
    fingerprint = owner.fingerprint(dataset, families=["tree"])
    audit, trace = (
        run_audit(fingerprint, lambda rows: [markup] * len(rows), name=markup, probes=False)
        for run_audit in (owner.audit, owner.trace)
    )
    evaluation = owner.evaluate_privacy(
        dataset, epsilons=[], model="tree", shadow_models=2, fingerprint=False
    )
    parties = {"owner": markup, "auditor": markup}
    for result, names, count in ((audit, parties, 6), (trace, parties, 8), (evaluation, {}, 2)):
        page = ReportPage(result.save_report(tmp_path / "report.html", **names).read_text())
        assert page.text.count(markup) >= count
        assert not page.tags & {"script", "iframe"}
