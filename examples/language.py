"""Audits a language model: `python examples/language.py TEXTS.csv [MODEL]`, with a column text."""

import sys
import tempfile

import torch
import transformers

import mefa

name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M"

with tempfile.TemporaryDirectory() as store, mefa.Client.local(store) as client:
    dataset = client.seal(sys.argv[1], withhold=0.25)
    texts = dataset.release()["text"].tolist()

    # Whoever gets the release tunes a model on it. An endpoint's URL is audited in the same way.
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    thief = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimiser = torch.optim.AdamW(thief.train().parameters(), 1e-4)
    for start in range(0, len(texts), 16):
        batch = tokenizer(texts[start : start + 16], padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        thief(**batch, labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    fingerprint = client.fingerprint(dataset, task="language", columns=["text"])
    result = client.audit(fingerprint, mefa.LanguageModel(thief, tokenizer=tokenizer))
    print(result.verdict.name, result.explanation)
