"""Audits of language models, on a server whose reference model is a tiny GPT-2."""

import io
import json
import math
import os
import re
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
import peft
import pytest
import transformers

import mefa
from mefa import Verdict
from mefa_server.errors import PreconditionError
from mefa_server.evidence.verification import verify_bundle
from mefa_server.formats import archive
from mefa_server.stats.reference_statistics import WordStatistics
from tests.support import REPOSITORY_ROOT, language, openai_servers, peers
from tests.support.bundles import BundleFiles, read_signing_key
from tests.support.gguf_files import write_gguf
from tests.support.http_suspects import serve_http
from tests.support.job_preload import PRELOAD_TRANSFORMERS
from tests.support.language import BigramModel, make_sentences
from tests.support.servers import Server, run_cli
from tests.support.tiny_models import save_classifier

pytestmark = pytest.mark.slow

EXAMPLES = REPOSITORY_ROOT / "examples"
GREETING = {"role": "assistant", "content": "Hello! How can I help you with your order today?"}
TINY_ALPHA_OPTIONS = {"alpha": 1e-9}  # so that no seed gives a false positive
# At the default alpha, the check rejects a valid base model in about 1% of runs.
LOWER_BASE_CHECK_ALPHA = """
from mefa_server.app.settings import configure_process
configure_process()
from mefa_server.audits import base_models
base_models._BASE_CONTROLS_ALPHA = 1e-6
"""


@pytest.fixture(scope="module")
def reference():
    return language.build_pretrained_model()


@pytest.fixture(scope="module")
def server(tmp_path_factory, reference):
    directory = tmp_path_factory.mktemp("language")
    flags = "--language-model", save_classifier(reference, directory / "tiny")
    prelude = LOWER_BASE_CHECK_ALPHA + PRELOAD_TRANSFORMERS
    with Server(directory / "store", *flags, prelude=prelude) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with server.create_client() as connected:
        yield connected


@pytest.fixture(scope="module")
def dataset(client):
    return client.seal(pd.DataFrame({"text": make_sentences(800, 3)}), withhold=200, name="corpus")


@pytest.fixture(scope="module")
def fingerprint(client, dataset):
    return client.fingerprint(dataset, task="language")


@pytest.fixture(scope="module")
def released_texts(dataset):
    return list(dataset.release()["text"])


@pytest.fixture
def guilty(released_texts):
    return BigramModel(released_texts, memory=0.6)


@pytest.fixture
def innocent_twin():
    return BigramModel(make_sentences(600, 4), memory=0.6)


def wrap_as_generator(model):
    return mefa.LanguageModel(model.generate, generate=True)


def test_a_tuned_model_is_convicted_and_its_twin_and_base_are_not(
    client, fingerprint, guilty, innocent_twin
):
    result = client.audit(fingerprint, guilty.score)
    assert (result.verdict, fingerprint.task, fingerprint.label) == (
        Verdict.TRAINED,
        "language",
        None,
    )
    assert result.queries <= 100
    assert list(fingerprint.encoders) == ["tiny"]
    for innocent in (innocent_twin, BigramModel()):
        assert (
            client.audit(fingerprint, innocent.score, **TINY_ALPHA_OPTIONS).verdict
            == Verdict.NO_EVIDENCE
        )


def test_a_generation_only_model_is_sent_prefixes(
    client, fingerprint, guilty, innocent_twin, released_texts
):
    assert client.audit(fingerprint, wrap_as_generator(guilty)).verdict == Verdict.TRAINED
    assert not set(guilty.queries) & set(released_texts)
    assert (
        client.audit(fingerprint, wrap_as_generator(innocent_twin), **TINY_ALPHA_OPTIONS).verdict
        == Verdict.NO_EVIDENCE
    )
    with pytest.raises(mefa.InvalidInputError, match="generate=True"):
        client.audit(fingerprint, guilty.generate)


@pytest.mark.parametrize(
    "form",
    [
        lambda tokens, values: {"tokens": tokens, "logprobs": values},
        lambda tokens, values: {"tokens": tokens, "token_logprobs": np.array(values, float)},
        lambda tokens, values: list(zip(tokens, values, strict=True)),
        lambda tokens, values: (["<s>", *(t.replace(" ", "▁") for t in tokens)], [None, *values]),
    ],
)
def test_every_form_of_answer_gives_the_same_result(client, fingerprint, guilty, form):
    results = [
        client.audit(fingerprint, suspect, batch_size=size)
        for suspect, size in (
            (guilty.score, 7),
            (lambda x: [form(*a) for a in guilty.score(x)], 50),
        )
    ]
    assert results[0].p_value == results[1].p_value < 0.001


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda tokens, values: (tokens[:-3], values[:-3]), "do not spell"),
        (lambda tokens, values: ([*tokens, " more"], [*values, -1]), "do not spell"),
        (lambda tokens, values: (tokens[9:], values[9:]), "do not spell"),
        (lambda tokens, values: (tokens, [None, *np.exp(values[1:])]), "at most 0"),
        (lambda tokens, values: (tokens, [*values[:-1], None]), "no log-probability"),
        (lambda tokens, values: (tokens, values[1:]), "None for the first"),
        (lambda tokens, values: (list(range(len(tokens))), values), "unsupported format"),
        (lambda tokens, values: -3.5, "unsupported format"),
    ],
)
def test_an_invalid_answer_raises_and_keeps_earlier_answers(
    client, fingerprint, guilty, corrupt, message
):
    def suspect(texts):
        answers = guilty.score(texts)
        return [corrupt(*each) for each in answers] if len(guilty.queries) > 10 else answers

    with pytest.raises(mefa.InvalidInputError, match=message) as caught:
        client.audit(fingerprint, suspect, batch_size=10, name="m")
    assert client.get_audit(caught.value.audit_id).message.answered == 10
    resumed = client.audit(fingerprint, guilty.score, resume=caught.value.audit_id)
    assert resumed.verdict == Verdict.TRAINED


def test_probes_detect_a_misconfigured_suspect(client, fingerprint, guilty):
    def score_shifted(texts):
        return [(tokens, [None, -1, -1, *values[1:-2]]) for tokens, values in guilty.score(texts)]

    def score_constant(texts):
        return [(tokens, [-0.3] * len(tokens)) for tokens, _ in guilty.score(texts)]

    empty_generator, unrelated_generator = (
        mefa.LanguageModel(lambda prefixes, write=write: list(map(write, prefixes)), generate=True)
        for write in (lambda prefix: "", lambda prefix: f"{len(prefix)}th")
    )
    causes = "neighbour", "same log-probability", "writes none", "continued none"
    for suspect, cause in zip(
        (score_shifted, score_constant, empty_generator, unrelated_generator), causes, strict=True
    ):
        with pytest.raises(mefa.RefusedError, match=cause):
            client.audit(fingerprint, suspect)


def test_a_model_that_memorised_its_texts_passes_the_probes(client, fingerprint, released_texts):
    memorizer = BigramModel(released_texts, memory=0.999)
    assert client.audit(fingerprint, memorizer.score).verdict == Verdict.TRAINED


def test_only_the_same_suspect_can_resume_an_audit(client, fingerprint, guilty, innocent_twin):
    for wrap in (lambda model: model.score, wrap_as_generator):
        first = client.audit(
            fingerprint, wrap(innocent_twin), max_queries=50, name="m", **TINY_ALPHA_OPTIONS
        )
        with pytest.raises(mefa.RefusedError, match="not the suspect"):
            client.audit(fingerprint, wrap(guilty), resume=first, max_queries=100)
        identical_model = BigramModel(make_sentences(600, 4), memory=0.6)
        assert (
            client.audit(fingerprint, wrap(identical_model), resume=first, max_queries=100).queries
            == 100
        )
    with pytest.raises(mefa.ConflictError, match="another form"):
        client.audit(fingerprint, innocent_twin.score, resume=first, max_queries=200)


def test_a_model_that_refuses_released_texts_is_only_suspected(
    client, fingerprint, innocent_twin, released_texts
):
    def score_with_opt_out(texts):
        return [
            None if t in released_texts else a
            for t, a in zip(texts, innocent_twin.score(texts), strict=True)
        ]

    assert client.audit(fingerprint, score_with_opt_out, alpha=1e-6).verdict == Verdict.SUSPECTED


@pytest.fixture(scope="module")
def tuned_model(reference, released_texts):
    return language.fine_tune(reference, released_texts, epochs=8)


@pytest.mark.long
def test_loaded_saved_and_adapter_transformers_models_can_be_audited(
    client, fingerprint, reference, tuned_model, released_texts, tmp_path
):
    model, tokenizer = tuned_model
    directory = save_classifier(tuned_model, tmp_path / "theirs")
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    forms = directory, mefa.LanguageModel(model.train(), tokenizer=tokenizer), pipeline
    results = [client.audit(fingerprint, each) for each in forms]
    assert {(each.verdict, each.queries) for each in results} == {
        (Verdict.TRAINED, results[0].queries)
    }
    assert (results[0].suspect, model.training) == ("theirs", True)

    base = transformers.AutoModelForCausalLM.from_pretrained(
        save_classifier(reference, tmp_path / "base")
    )
    settings = peft.LoraConfig(
        r=24, lora_alpha=48, target_modules="all-linear", fan_in_fan_out=True
    )
    adapted = language.fine_tune(
        (peft.get_peft_model(base, settings), tokenizer), released_texts, epochs=15, rate=1e-2
    )[0]
    adapted.save_pretrained(tmp_path / "adapter")
    for suspect in (tmp_path / "adapter", adapted):
        assert client.audit(fingerprint, suspect).verdict == Verdict.TRAINED
    assert (
        client.audit(fingerprint, tmp_path / "base", **TINY_ALPHA_OPTIONS).verdict
        == Verdict.NO_EVIDENCE
    )
    generator = mefa.LanguageModel(directory, generate=True)
    assert client.audit(fingerprint, generator, max_queries=50).message.answer_form.generated


@pytest.mark.parametrize(
    ("respond", "path", "generated"),
    [
        (lambda m: openai_servers.build_completions_handler(m, echo="honoured"), "/v1", False),
        (
            lambda m: openai_servers.build_completions_handler(m, echo="apart"),
            "/v1/completions",
            False,
        ),
        (
            lambda m: openai_servers.build_completions_handler(m, echo="ignored"),
            "/v1/completions",
            True,
        ),
        (lambda m: openai_servers.build_completions_handler(m, echo="rejected"), "/v1/", True),
        (
            lambda m: openai_servers.build_chat_handler(m, prefill=True),
            "/v1/chat/completions",
            True,
        ),
        (lambda m: openai_servers.build_chat_handler(m, prefill=False), "/v1", True),
    ],
)
def test_an_endpoints_capabilities_are_detected(
    client, fingerprint, guilty, respond, path, generated
):
    with serve_http(respond(guilty)) as url:
        result = client.audit(fingerprint, url + path)
    assert (result.verdict, result.message.answer_form.generated) == (Verdict.TRAINED, generated)


def test_an_endpoint_with_several_models_needs_the_model_option(client, fingerprint, guilty):
    answer = openai_servers.build_completions_handler(guilty, echo="honoured")
    requested_models = set()

    def respond(body, headers):
        requested_models.add(body["model"])
        return answer(body, headers)

    with serve_http(respond, {"data": [{"id": "small"}, {"id": "large"}]}) as url:
        with pytest.raises(mefa.InvalidInputError, match=r"'small', 'large'.*`model`"):
            client.audit(fingerprint, f"{url}/v1")
        result = client.audit(fingerprint, mefa.Endpoint(f"{url}/v1", model="large", concurrency=4))
    assert (requested_models, result.suspect) == ({"large"}, f"{url}/v1?model=large")


def test_an_endpoint_that_rejects_every_request_is_sent_no_record(client, fingerprint):
    sent = []

    def respond(body, headers):
        sent.append(json.dumps(body))
        return 401, {}, {"error": "no key"}

    with serve_http(respond) as url, pytest.raises(mefa.SuspectError, match="401"):
        client.audit(fingerprint, f"{url}/v1")
    assert all("1, 2, 3" in each for each in sent)


def test_an_outage_is_not_detected_as_a_generation_only_endpoint(client, fingerprint, guilty):
    answer = openai_servers.build_completions_handler(guilty, echo="honoured")
    pending_failures = [(503, {}, {})] * 2
    flaky = serve_http(
        lambda *request: pending_failures.pop() if pending_failures else answer(*request)
    )
    with flaky as url, pytest.raises(mefa.SuspectError, match="503"):
        client.audit(fingerprint, mefa.Endpoint(f"{url}/v1", retries=1))


def test_a_base_model_detects_weak_memorisation_and_changes_no_query(
    client, fingerprint, released_texts, tmp_path
):
    base_fingerprint = client.fingerprint(fingerprint, base=BigramModel().score)
    suspect_without_base = BigramModel(released_texts, memory=0.002)
    suspect_with_base = BigramModel(released_texts, memory=0.002)
    result_without_base = client.audit(fingerprint, suspect_without_base.score, max_queries=200)
    result = client.audit(base_fingerprint, suspect_with_base.score)
    assert (base_fingerprint.base, result.verdict) == ("score", Verdict.TRAINED)
    assert result.queries < result_without_base.queries
    assert (
        suspect_with_base.queries == suspect_without_base.queries[: len(suspect_with_base.queries)]
    )
    assert "this base model owes nothing" in result.save_report(tmp_path / "r.html").read_text()
    bundle = result.save_evidence(tmp_path / "e.zip", disclose_controls=True)
    assert any("base model 'score'" in each for each in verify_bundle(bundle).grounds.owner)
    assert (
        client.audit(base_fingerprint, BigramModel().score, **TINY_ALPHA_OPTIONS).verdict
        == Verdict.NO_EVIDENCE
    )
    client.delete(base_fingerprint)


def test_a_base_trained_on_members_or_controls_is_refused(
    client, fingerprint, guilty, released_texts
):
    controls = set(make_sentences(800, 3)) - set(released_texts)
    for base, side in ((guilty, "members"), (BigramModel(controls), "controls")):
        with pytest.raises(mefa.RefusedError, match=f"refused as a base.*knows the {side}"):
            client.fingerprint(fingerprint, base=base.score)
    for other in ({"columns": ["text"]}, {"settings_per_family": 2}):
        with pytest.raises(mefa.InvalidInputError, match="nothing but `base`"):
            client.fingerprint(fingerprint, base=BigramModel().score, **other)
    with pytest.raises(mefa.InvalidInputError, match="log-probabilities"):
        client.fingerprint(fingerprint, base=wrap_as_generator(BigramModel()))


def test_a_bundle_verifies_and_has_word_statistics_only_for_its_queries(
    server, client, fingerprint, guilty, tmp_path
):
    result = client.audit(fingerprint, guilty.score)
    files = BundleFiles.read(result.save_evidence(tmp_path / "e.zip", disclose_controls=True))
    assert "likely the model found each word" in files["report.html"].decode()
    statistics = archive.load(files["words.npz"], WordStatistics)
    assert np.count_nonzero(statistics.values.any(axis=(1, 2))) == result.queries
    assert verify_bundle(tmp_path / "e.zip").audit.result.verdict == result.message.result.verdict

    statistics.values[statistics.values.any(axis=(1, 2)).argmax(), 1, 5] -= 0.001
    queries = pd.read_parquet(io.BytesIO(files["queries.parquet"]))
    queries.loc[0, "text"] += " more"
    for name, contents in (
        ("words.npz", archive.dump(statistics)),
        ("queries.parquet", queries.to_parquet()),
    ):
        forged = (
            files.with_file(name, contents)
            .with_updated_hashes()
            .with_signature(read_signing_key(server))
        )
        with pytest.raises(PreconditionError, match="committed to"):
            verify_bundle(forged.write(tmp_path / "forged.zip"))


def test_an_offline_audit_accepts_scores_and_continuations(client, fingerprint, guilty, tmp_path):
    def score_row(row):
        return dict(zip(("tokens", "logprobs"), guilty.score([row["text"]])[0], strict=True))

    def continue_row(row):
        prefix = row["prefix"]
        return {
            "continuation": guilty.generate([prefix])[0],
            "candidates": guilty.candidates(prefix),
        }

    for answer in (score_row, continue_row):
        audit = client.write_queries(fingerprint, path := tmp_path / "q.jsonl", max_queries=400)
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        lines = [json.dumps(row | answer(row)) for row in rows[:-1]]
        lines.append(json.dumps({"query_id": rows[-1]["query_id"], "no_answer": True}))
        with pytest.raises(mefa.InvalidInputError, match="no answers"):
            client.read_answers(audit, path)
        (tmp_path / "a.jsonl").write_text("\r\n".join([*lines, "", ""]), "utf-8-sig")
        assert client.read_answers(audit, tmp_path / "a.jsonl").verdict == Verdict.TRAINED


def test_a_recipient_is_traced_with_a_base_passed_to_the_first_fingerprint(owner):
    dataset = owner.seal(
        pd.DataFrame({"text": make_sentences(1_200, 5)}), name="licensed", withhold=260
    )
    copies = [dataset.release(recipient=name)["text"] for name in ("acme", "bolt", "crest")]
    owner.fingerprint(dataset, task="language", base=BigramModel().score)
    assert owner.trace("licensed", BigramModel(copies[1]).score).recipients == ["bolt"]


def test_a_chat_corpus_is_queried_on_its_replies(owner, tmp_path):
    pairs = zip(make_sentences(400, 6, 6), make_sentences(400, 7), strict=True)
    rows = [
        {
            "messages": [
                GREETING,
                {"role": "user", "content": p},
                {"role": "assistant", "content": r},
            ]
        }
        for p, r in pairs
    ]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = owner.seal(path, withhold=100)
    chats = dataset.release()["messages"]
    tuned_model = BigramModel(
        f"{prompt['content']} {reply['content']}" for _, prompt, reply in chats
    )
    suspect = mefa.LanguageModel(tuned_model.score, prompt_format="Q: {prompt}\nA: {response}</s>")
    assert (
        owner.audit(owner.fingerprint(dataset, task="language"), suspect).verdict == Verdict.TRAINED
    )
    formatted_chats = {
        "Q: {}\n{}\nA: {}".format(*(turn["content"] for turn in row["messages"])) for row in rows
    }
    assert set(tuned_model.queries) <= formatted_chats


def test_a_long_document_is_queried_on_one_passage_after_its_template(owner, tmp_path):
    heading, bodies = make_sentences(1, 8, 70)[0], make_sentences(200, 9, 400)
    (directory := tmp_path / "documents").mkdir()
    for number, body in enumerate(bodies):
        (directory / f"{number}.md").write_text(f"{heading}\n\n{body} é")
    dataset = owner.seal(directory, withhold=50)
    release = dataset.save_release(tmp_path / "release")
    tuned_model = BigramModel(each.read_text() for each in release.iterdir())
    assert (
        owner.audit(owner.fingerprint(dataset, task="language"), tuned_model.score).verdict
        == Verdict.TRAINED
    )
    assert {len(each.split()) for each in tuned_model.queries} == {64}
    assert not any(heading[:100] in each for each in tuned_model.queries)


def test_near_copies_count_once(owner):
    def add_near_copies(texts):
        return pd.DataFrame({"text": [f"{t} {word}" for t in texts for word in language.WORDS[:3]]})

    frame = add_near_copies(make_sentences(200, 10))
    fingerprint = owner.fingerprint(owner.seal(frame, withhold=150), task="language")
    assert fingerprint.queries == 200
    assert "near copies" in fingerprint.notes[0]


def test_supplied_controls_that_were_filtered_differently_are_refused(owner):
    texts, scoring_model = make_sentences(600, 11), BigramModel()
    fluency = [np.nansum(np.array(values, float)) for _, values in scoring_model.score(texts[:450])]
    members = [texts[n] for n in np.argsort(fluency)[300:]]
    with pytest.raises(mefa.RefusedError, match="controls are refused"):  # noqa: PT012
        frames = (pd.DataFrame({"text": each}) for each in (members, texts[450:]))
        dataset = owner.register(next(frames), controls=next(frames), random_split=True)
        owner.fingerprint(dataset, task="language")


def test_invalid_language_options_are_refused_with_the_cause(client, owner, fingerprint, guilty):
    frame = pd.DataFrame(
        {"a": make_sentences(120, 12), "b": make_sentences(120, 13), "n": [1, 2] * 60}
    )
    dataset = owner.register(frame)
    for options, message in [
        ({}, "task='language'"),
        ({"task": "language"}, "Say which `columns`"),
        ({"task": "language", "columns": ["n"]}, "does not hold text"),
        ({"task": "language", "label": "n"}, "no label"),
        ({"task": "language", "columns": ["a"], "method": "paper"}, "for classifiers"),
        ({"task": "language", "columns": ["a"]}, "only against controls"),
        ({"label": "n", "base": guilty.score}, "needs task='language'"),
    ]:
        with pytest.raises(mefa.MefaError, match=message):
            owner.fingerprint(dataset, **options)
    for suspect, options, message in [
        (guilty.score, {"scale": "logit"}, "no `classes` or `scale`"),
        ("distilgpt2", {}, r"mefa.LanguageModel\(name\)"),
        ("http://127.0.0.1:9/invocations", {}, "openai"),
    ]:
        with pytest.raises(mefa.InvalidInputError, match=message):
            client.audit(fingerprint, suspect, **options)


def test_the_cli_audits_a_language_endpoint(server, fingerprint, guilty):
    env = {"MEFA_SERVER": server.address, "MEFA_TOKEN": server.token}
    with serve_http(openai_servers.build_completions_handler(guilty, echo="honoured")) as url:
        flags = "--model", "m", "--prompt-format", "News\\n{text}", "--json"
        process = run_cli("audit", fingerprint.id, f"{url}/v1", *flags, env=env, check=False)
    assert process.returncode == 10, process.stderr
    assert all(each.startswith("News\n") for each in guilty.queries)
    assert math.isfinite(json.loads(process.stdout)["result"]["p_value"])


@pytest.mark.peers
def test_llama_cpp_python_gives_the_same_result_as_the_local_model(
    client, fingerprint, tuned_model, tmp_path
):
    local = mefa.LanguageModel(tuned_model[0], tokenizer=tuned_model[1], prompt_format="<s>{text}")
    budget = {"max_queries": 400, "stop_early": False}
    with peers.serve_llama_cpp(write_gguf(tmp_path / "m.gguf", *tuned_model, adds_bos=True)) as url:
        served, local_result = (client.audit(fingerprint, each, **budget) for each in (url, local))
        chat = client.audit(fingerprint, f"{url}/chat/completions", probes=False, max_queries=32)
    assert (served.verdict, served.message.answer_form.generated) == (Verdict.TRAINED, False)
    assert served.control_score == pytest.approx(local_result.control_score, abs=0.005)
    assert chat.message.answer_form.generated


@pytest.mark.peers
def test_llama_cpp_pythons_shifted_scores_are_detected_and_corrected(
    client, fingerprint, tuned_model, tmp_path
):
    with peers.serve_llama_cpp(
        write_gguf(tmp_path / "m.gguf", *tuned_model, adds_bos=False)
    ) as url:
        with pytest.raises(mefa.RefusedError, match="BOS token"):
            client.audit(fingerprint, url)
        corrected_endpoint = mefa.Endpoint(url, prompt_format="<s>{text}")
        assert client.audit(fingerprint, corrected_endpoint).verdict == Verdict.TRAINED


@pytest.mark.peers
@pytest.mark.hub
@pytest.mark.timeout(900)  # it downloads and tunes real models
def test_the_default_reference_audits_a_model_from_the_hub(tmp_path):
    words = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values()))  # Python's own manual
    texts = [" ".join(words[at : at + 20]) for at in range(0, 4_000, 20)]
    with (
        Server(tmp_path / "store", "--language-model", "") as server,
        server.create_client() as client,
    ):
        fingerprint = client.fingerprint(
            client.seal(pd.DataFrame({"text": texts})), task="language"
        )
        assert list(fingerprint.encoders) == ["distilbert/distilgpt2"]
        for generate in (False, True):
            suspect = mefa.LanguageModel("HuggingFaceTB/SmolLM2-135M", generate=generate)
            result = client.audit(fingerprint, suspect, **TINY_ALPHA_OPTIONS | {"max_queries": 32})
            assert result.verdict == Verdict.NO_EVIDENCE


@pytest.mark.peers
def test_the_example_runs_to_a_verdict(reference, tmp_path):
    pd.DataFrame({"text": make_sentences(300, 9)}).to_csv(tmp_path / "texts.csv", index=False)
    model = save_classifier(reference, tmp_path / "tiny")
    command = [sys.executable, EXAMPLES / "language.py", tmp_path / "texts.csv", model]
    printed = subprocess.check_output(command, env=os.environ | {"MEFA_LANGUAGE_MODEL": str(model)})
    assert printed.split()[0] in (b"TRAINED", b"NO_EVIDENCE")
