"""Conversations and directories of documents are sealed, versioned and released like tables."""

import json

import pandas as pd
import polars as pl
import pytest

import mefa
from tests.support.conversations import make_conversations
from tests.support.language import make_sentences


def write_conversations(path, conversations):
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations))
    return path


def write_documents(directory, texts, *, encoding="utf-8", newline="\n"):
    for number, text in enumerate(texts):
        (path := directory / f"part-{number % 3}" / f"{number}.txt").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(f"Café\n{text}\n", encoding, newline=newline)
    return directory


def read_documents(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*.txt")}


def test_conversations_are_one_dataset_in_any_format_and_stay_lists(owner, tmp_path):
    conversations = make_conversations(200, 20)
    dataset = owner.seal(write_conversations(tmp_path / "chats.jsonl", conversations))
    frame = pd.DataFrame({"messages": conversations[::-1]})
    frame.to_parquet(tmp_path / "chats.parquet")
    for same in (frame, tmp_path / "chats.parquet", pl.read_ndjson(tmp_path / "chats.jsonl")):
        assert owner.seal(same).id == dataset.id
    lines = dataset.save_release(tmp_path / "release.jsonl").read_text().splitlines()
    released = [json.loads(line)["messages"] for line in lines]
    assert len(released) == 180
    assert all(each in conversations for each in released)
    assert list(dataset.release()["messages"]) == released

    grown = owner.seal(
        write_conversations(tmp_path / "chats.jsonl", conversations + make_conversations(100, 22))
    )
    assert (grown.version, grown.kept, grown.added) == (2, 200, 100)
    lines = grown.save_release(tmp_path / "next.jsonl").read_text().splitlines()
    assert [
        each for each in (json.loads(n)["messages"] for n in lines) if each in conversations
    ] == released


@pytest.mark.parametrize("other_value", ["plain text", 7])
def test_a_column_that_mixes_conversations_with_other_values_is_refused(
    owner, tmp_path, other_value
):
    with pytest.raises(mefa.InvalidInputError, match="'messages' holds lists"):
        owner.seal(
            write_conversations(
                tmp_path / "chats.jsonl", [*make_conversations(150, 24), other_value]
            )
        )


def test_a_directory_of_documents_is_released_as_a_directory(owner, tmp_path, caplog):
    texts = make_sentences(150, 26, 80)
    directory = write_documents(tmp_path / "docs", texts[:120])
    (directory / "cover.png").write_bytes(b"")
    dataset = owner.seal(directory)
    assert "not cover.png" in caplog.text
    release = read_documents(dataset.save_release(tmp_path / "release"))
    assert len(release) == 108
    assert release.items() <= read_documents(directory).items()
    assert [each.format for each in dataset.deliveries] == ["folder"]
    assert list(dataset.release().columns) == ["file", "text"]

    windows = write_documents(
        tmp_path / "windows", texts[:120], encoding="utf-8-sig", newline="\r\n"
    )
    assert owner.seal(windows).id == dataset.id
    legacy = write_documents(tmp_path / "legacy", texts[:120], encoding="cp1252")
    with pytest.raises(mefa.InvalidInputError, match=r"0\.txt' is not text in UTF-8.*`encoding`"):
        owner.seal(legacy)
    assert owner.seal(legacy, encoding="cp1252").id == dataset.id

    controls = sorted(read_documents(directory).keys() - release.keys())
    write_documents(directory, texts)
    edited = (directory / controls[0]).read_text() + "One more line."
    (directory / controls[0]).write_text(edited)
    moved = b"A title\n" + (directory / controls[1]).read_bytes()
    (directory / controls[1]).rename(directory / "moved.txt").write_bytes(moved)
    later = read_documents(owner.seal(directory).save_release(tmp_path / "later"))
    assert not later.keys() & set(controls)
    assert moved not in later.values()


def test_tool_calls_and_content_parts_round_trip(owner, tmp_path):
    conversations = make_conversations(150, 30)
    for number, turns in enumerate(conversations):
        turns[1]["tool_calls"] = [{"name": "find", "arguments": {f"key{number % 3}": number}}]
    rows = [
        {"messages": turns, "tools": [{"name": "find", "parameters": {}}]}
        for turns in conversations
    ]
    dataset = owner.seal(write_conversations(tmp_path / "plain.jsonl", conversations))
    assert owner.seal(pd.DataFrame({"messages": conversations})).id == dataset.id
    assert all(each in conversations for each in dataset.release()["messages"])

    conversations[0][0]["content"] = [{"type": "text", "text": "In parts"}]
    (path := tmp_path / "tools.jsonl").write_text("\n".join(map(json.dumps, rows)))
    later = owner.seal(path, name="plain.jsonl")
    assert all(each in rows for each in later.release().to_dict("records"))


def test_edited_chats_keep_their_roles(owner, tmp_path):
    conversations, path = make_conversations(300, 32), tmp_path / "chats.jsonl"
    released = list(owner.seal(write_conversations(path, conversations)).release()["messages"])
    controls = [each for each in conversations if each not in released]
    system, thanks = ({"role": role, "content": "Be brief, please"} for role in ("system", "user"))
    sharegpt_format = [
        [{"from": t["role"], "value": t["content"]} for t in turns] for turns in conversations
    ]
    for changed in ([[system, *turns] for turns in conversations], sharegpt_format):
        expected = [new for new, old in zip(changed, conversations, strict=True) if old in released]
        assert (
            list(owner.seal(write_conversations(path, changed)).release()["messages"]) == expected
        )
    edited = [[*turns, thanks] if turns in controls else turns for turns in conversations]
    assert list(owner.seal(write_conversations(path, edited)).release()["messages"]) == released


@pytest.mark.parametrize("separator", ",;\t")
def test_a_csv_file_may_have_one_column_of_texts(owner, tmp_path, separator):
    frame = pd.DataFrame({"text": make_sentences(150, 36)})
    frame.loc[::7, "text"] += ', and "more";\nbelow'
    frame.loc[1::7, "text"] += ", too"
    frame.to_csv(tmp_path / "texts.csv", sep=separator, index=False, encoding="utf-8-sig")
    assert owner.seal(tmp_path / "texts.csv").id == owner.seal(frame).id


def get_released_ids(dataset):
    return set(dataset.release()["id"])


@pytest.mark.parametrize("change", ["cleaned", "as chat"])
def test_reformatted_texts_never_release_a_control(owner, change):
    texts, ids = make_sentences(400, 40, 40), [f"k{n}" for n in range(400)]
    turns = [[{"role": "assistant", "content": each}] for each in texts]
    again = pd.DataFrame({"text": texts} if change == "cleaned" else {"messages": turns})
    first = pd.DataFrame({"id": ids, "text": [f"<p>{each}</p>" for each in texts]})
    released = get_released_ids(owner.seal(first, key="id", name="raw"))
    expected = again[first["id"].isin(released)].iloc[:, 0]
    assert list(owner.seal(again, name="clean").release().iloc[:, 0]) == list(expected)
    assert get_released_ids(owner.seal(again.assign(id=ids), key="id", name="clean")) == released
    assert owner.seal(pd.DataFrame({"text": make_sentences(400, 41, 40)})).controls == 40


def test_edited_copies_beside_their_originals_share_their_roles(owner):
    texts = make_sentences(400, 42, 40)
    released = set(owner.seal(pd.DataFrame({"text": texts}), name="corpus").release()["text"])
    both = pd.DataFrame({"text": [*texts, *(f"{each} thanks" for each in texts)]})
    again = owner.seal(both, name="corpus").release()["text"]
    assert {each.removesuffix(" thanks") for each in again} == released


@pytest.mark.parametrize("name", ["corpus", "renamed"])
@pytest.mark.parametrize("is_deleted_first", [False, True])
def test_a_version_with_rewritten_texts_is_refused_unless_declared(owner, name, is_deleted_first):
    texts = make_sentences(400, 43, 40)
    owner.seal(pd.DataFrame({"text": texts}), name="corpus").release()
    if is_deleted_first:
        owner.seal(pd.DataFrame({"text": texts[100:]}), name="corpus")
    rewritten = [" ".join(reversed(each.split())) for each in texts[:100]]
    version = pd.DataFrame({"text": [*rewritten, *texts[100:]]})
    with pytest.raises(mefa.RefusedError, match=r"lacks 100 .* `key`.*new_records=True"):
        owner.seal(version, name=name)
    assert owner.seal(version, name=name, new_records=True).added == 100
