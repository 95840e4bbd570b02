"""`AsyncClient`, its views and asynchronous suspects, on a real server."""

import asyncio
import contextvars
import functools
import threading

import grpc
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import mefa
from mefa._adapters.suspect import build_language_suspect
from mefa._async import views
from mefa._async.operations import OperationRunner
from mefa._client import client as client_module
from tests.support.asynchronous import (
    MAX_WAIT_SECONDS,
    cancel_task,
    create_async_client,
    make_async,
    run_in_event_loop,
)
from tests.support.data import make_customers, train_model
from tests.support.recording import TINY_ALPHA

pytestmark = pytest.mark.slow

request_id = contextvars.ContextVar("request_id", default=None)


class AsyncModel:
    """A classifier whose columns are in reverse order, which only `classes_` reveals."""

    def __init__(self, model):
        self._model, self.classes_ = model, model.classes_[::-1]

    async def predict_proba(self, rows):
        return self._model.predict_proba(rows)[:, ::-1]


class AsyncCallable(AsyncModel):
    __call__, predict_proba = AsyncModel.predict_proba, None


SUSPECT_FACTORIES = {
    "call_async": lambda model: make_async(model.predict_proba),
    "AsyncModel": AsyncModel,
    "AsyncCallable": AsyncCallable,
    "partial": lambda model: functools.partial(make_async(type(model).predict_proba), model),
    "<lambda>": lambda model: lambda rows: make_async(model.predict_proba)(rows),
}


def train_tree(x, y):
    return train_model(x.assign(plan=y), DecisionTreeClassifier(random_state=0))


@pytest.mark.parametrize("name", SUSPECT_FACTORIES)
@run_in_event_loop
async def test_each_form_of_suspect_is_convicted_under_its_name(server, fingerprint, guilty, name):
    async with create_async_client(server) as client:
        result = await client.audit(fingerprint, SUSPECT_FACTORIES[name](guilty))
    assert (result.verdict, result.suspect) == ("TRAINED", name)


@pytest.mark.parametrize("name", SUSPECT_FACTORIES)
@pytest.mark.filterwarnings("error")  # such as that of a coroutine that is never awaited
def test_the_blocking_client_rejects_an_async_suspect(client, fingerprint, guilty, name):
    with pytest.raises(mefa.InvalidInputError, match=r"mefa\.AsyncClient") as raised:
        client.audit(fingerprint, SUSPECT_FACTORIES[name](guilty))
    # Only a lambda must be called to be recognized, so the others open no audit.
    assert (raised.value.audit_id is not None) == (name == "<lambda>")


def test_the_blocking_client_rejects_an_async_train_function(client, dataset):
    with pytest.raises(mefa.InvalidInputError, match=r"mefa\.AsyncClient"):
        client.evaluate_privacy(dataset, train=make_async(train_tree))


@pytest.mark.parametrize("generate", [False, True])
@run_in_event_loop
async def test_a_language_model_can_be_async(generate):
    def answer_texts(texts):
        return [f"after {text}" if generate else (text.split(), [None, -1.0]) for text in texts]

    def collect_answers(function):
        adapter = build_language_suspect(mefa.LanguageModel(function, generate=generate))
        return list(adapter.answer_queries([7], queries))

    queries = pd.DataFrame({"messages": ["[]"], "text": ["two words"], "prefix": ["two"]})
    collect_async_answers = functools.partial(collect_answers, make_async(answer_texts))
    answers = await OperationRunner().run_blocking(collect_async_answers)
    assert answers[0][0].query_ids == [7]
    assert repr(answers) == repr(collect_answers(answer_texts))


@pytest.mark.parametrize("error", [ValueError("no GPU"), asyncio.CancelledError()])
@run_in_event_loop
async def test_an_async_suspects_exception_is_a_suspect_error(server, fingerprint, error):
    async def predict(rows):
        raise error

    async with create_async_client(server) as client:
        with pytest.raises(mefa.SuspectError) as raised:
            await client.audit(fingerprint, predict)
        assert type(raised.value.__cause__) is type(error)
        assert (await client.get_audit(raised.value.audit_id)).verdict == "UNDECIDED"


@run_in_event_loop
async def test_suspects_and_grpc_calls_get_the_callers_context(
    server, fingerprint, guilty, monkeypatch
):
    observed, loop_thread = set(), threading.current_thread()

    def record_context(source):
        observed.add((source, request_id.get(), threading.current_thread() is loop_thread))

    def predict(source, rows):
        record_context(source)
        return guilty.predict_proba(rows)

    def create_channel(address, *options):
        channel = grpc.insecure_channel(address)
        create_method = channel.unary_unary

        def create_recording_method(*arguments, **keywords):
            method = create_method(*arguments, **keywords)
            start_call = method.future
            method.future = lambda *a, **k: record_context("gRPC") or start_call(*a, **k)
            return method

        channel.unary_unary = create_recording_method
        return channel

    monkeypatch.setattr(client_module, "open_channel", create_channel)
    concurrent = functools.partial(predict, "concurrent")
    concurrent.max_concurrent_requests = 2
    suspects = [make_async(functools.partial(predict, "async")), concurrent, "missing.onnx"]
    request_id.set("request 1")
    async with create_async_client(server) as client:
        results = await client.audit_many(fingerprint, suspects, max_queries=32)
    assert list(map(type, results)) == [*[mefa.AsyncAuditResult] * 2, mefa.InvalidInputError]
    assert observed == {
        ("async", "request 1", True),
        ("concurrent", "request 1", False),
        ("gRPC", "request 1", False),
    }


@run_in_event_loop
async def test_a_hundred_audits_run_at_once_and_closing_cancels_them(server, fingerprint):
    audit_count, cancelled_calls = 100, []
    barrier = asyncio.Barrier(audit_count + 1)

    async def predict(rows):
        try:
            await barrier.wait()
            await asyncio.Event().wait()
        finally:
            cancelled_calls.append(rows)

    async with create_async_client(server) as client:
        audits = [client.audit(fingerprint, predict, max_queries=32) for _ in range(audit_count)]
        outcomes = asyncio.gather(*audits, return_exceptions=True)
        await barrier.wait()
    assert {type(outcome) for outcome in await outcomes} == {mefa.CancelledError}
    assert len(cancelled_calls) == audit_count
    with pytest.raises(mefa.UnavailableError, match="closed"):
        await client.public_key()


@run_in_event_loop
async def test_watch_yields_a_result_each_round(server, fingerprint, innocent):
    options = {"every": 0, "rounds": 2, "alpha": TINY_ALPHA, "max_queries": 32, "name": "async"}
    async with create_async_client(server) as client:
        rounds = client.watch(fingerprint, make_async(innocent.predict_proba), **options)
        results = [result async for result in rounds]
        assert [result.verdict for result in results] == ["NO_EVIDENCE"] * 2
        assert isinstance(results[0], mefa.AsyncAuditResult)

        rounds = client.watch(fingerprint, make_async(innocent.predict_proba), **options)
        await anext(rounds)
    await rounds.aclose()  # A generator can be finalized after its client has closed.


@run_in_event_loop
async def test_views_download_and_either_client_accepts_them(
    server, client, dataset, fingerprint, guilty, tmp_path
):
    async with create_async_client(server) as async_client:
        async_dataset = await async_client.get(dataset)
        async_fingerprint = await async_client.get_fingerprint(fingerprint)
        assert client.get(async_dataset) == async_dataset
        assert (await async_dataset.release()).equals(dataset.release())
        assert await async_dataset.deliveries == dataset.deliveries
        file = fingerprint.files[0]
        assert await async_fingerprint.download(file) == fingerprint.download(file)

        result = await async_client.get(client.audit(async_fingerprint, guilty))
        report = await result.save_report(tmp_path / "report.html")
        assert result.id in report.read_text(encoding="utf-8")
        with pytest.raises(mefa.RefusedError):
            await result.save_evidence(tmp_path / "evidence.zip")
        with pytest.raises(mefa.InvalidInputError, match="Did you mean `alpha`"):
            await async_client.audit(async_fingerprint, guilty, alfa=0.1)


@run_in_event_loop
async def test_a_list_can_be_awaited_or_iterated(server, monkeypatch):
    monkeypatch.setattr(views, "_ITEMS_PER_THREAD", 2)
    async with create_async_client(server, token=server.create_tenant_token()) as client:
        assert await client.list_datasets() == []
        sealed = [
            await client.seal(make_customers(200, seed), name=f"table {seed}", new_records=True)
            for seed in range(3)
        ]
        assert await client.list_datasets() == sealed
        async for dataset in client.list_datasets():
            assert isinstance(dataset, mefa.AsyncDataset)
            await client.delete(dataset)
        assert await client.list_datasets() == []
        with pytest.raises(mefa.NotFoundError):
            await client.list_audits("missing")


@run_in_event_loop
async def test_a_job_is_awaited_and_its_model_can_be_async(server):
    async with create_async_client(server, token=server.create_tenant_token()) as client:
        dataset = await client.seal(make_customers(400, seed=5), label="plan")
        model = AsyncModel(train_model(await dataset.release()))
        job = await client.fingerprint(dataset, model=model, wait=False)
        fingerprint = await job.result()
        assert job.state == "succeeded"
        assert isinstance(fingerprint, mefa.AsyncFingerprint)
        assert fingerprint.basis == "OWN_MODEL"


@run_in_event_loop
async def test_evaluate_model_takes_an_async_model_and_train_function(server):
    records = make_customers(300, seed=6)
    members, non_members = records[:150], records[150:]
    async with create_async_client(server, token=server.create_tenant_token()) as client:
        evaluation = await client.evaluate_model(
            AsyncModel(train_model(members)),
            members,
            non_members,
            label="plan",
            train=make_async(lambda x, y: AsyncModel(train_tree(x, y))),
            shadow_models=2,
        )
        assert "lira" in set(evaluation.to_frame()["attack"])
        assert b"<html" in await evaluation.download("report.html")


@run_in_event_loop
async def test_a_local_server_starts_off_the_loop_and_stops_on_cancel_or_close(
    tmp_path, monkeypatch
):
    loop, servers, may_continue = asyncio.get_running_loop(), asyncio.Queue(), threading.Event()

    class ObservedServer(client_module.LocalServer):
        def wait_until_ready(self):
            loop.call_soon_threadsafe(servers.put_nowait, self)
            assert may_continue.wait(MAX_WAIT_SECONDS)  # Only a free event loop can set it.
            super().wait_until_ready()

    monkeypatch.setattr(client_module, "LocalServer", ObservedServer)
    opening = asyncio.ensure_future(mefa.AsyncClient.local(tmp_path / "cancelled"))
    server = await servers.get()
    may_continue.set()
    await cancel_task(opening)
    await asyncio.to_thread(server._process.wait, MAX_WAIT_SECONDS)

    async with mefa.AsyncClient.local(tmp_path / "store") as client:
        assert await client.list_datasets() == []
    assert (await servers.get())._process.poll() is not None
