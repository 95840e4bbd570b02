"""Tiny transformers models, built offline from a seed."""

import io

import numpy as np
import torch
import transformers
from PIL import Image

WORDS = [
    "the", "a", "film", "plot", "cast", "is", "was", "not", "very", "good", "bad", "dull", "fine",
]  # fmt: skip
LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789"
MAX_TOKENS, IMAGE_SIZE = 32, 16
_SIZE = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "initializer_range": 0.3,  # so that an untrained model's answers differ from record to record
}


def build_tokenizer(words=WORDS):
    """Return a WordPiece tokenizer that splits any word outside `words` into letters."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *LETTERS]
    pieces += [f"##{letter}" for letter in LETTERS]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    return transformers.BertTokenizer(vocab=vocabulary, model_max_length=MAX_TOKENS)


def build_image_processor():
    return transformers.ViTImageProcessorPil(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE})


def build_text_classifier(labels=2, seed=0, words=WORDS, **settings):
    """A BERT and its tokenizer. `labels` is their number, or their names."""
    tokenizer = build_tokenizer(words)
    sizes = {**_SIZE, "vocab_size": len(tokenizer), "max_position_embeddings": MAX_TOKENS}
    config = transformers.BertConfig(**{**sizes, **_build_label_config(labels), **settings})
    return _create_seeded_model(transformers.BertForSequenceClassification, config, seed), tokenizer


def build_image_classifier(labels=2, seed=0, **settings):
    """A ViT and its image processor."""
    sizes = {**_SIZE, "image_size": IMAGE_SIZE, "patch_size": 4}
    config = transformers.ViTConfig(**{**sizes, **_build_label_config(labels), **settings})
    return _create_seeded_model(
        transformers.ViTForImageClassification, config, seed
    ), build_image_processor()


def build_text_pipeline(classifier, **settings):
    model, tokenizer = classifier
    return transformers.pipeline("text-classification", model, tokenizer=tokenizer, **settings)


def build_image_pipeline(classifier, **settings):
    model, processor = classifier
    return transformers.pipeline(
        "image-classification", model, image_processor=processor, **settings
    )


def save_classifier(classifier, directory):
    for part in classifier:
        part.save_pretrained(directory)
    return directory


def make_photo(seed, size=(24, 18), kind="JPEG", mode="RGB", **options):
    """Return an encoded image of random noise. `size` is (width, height)."""
    values = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)
    Image.fromarray(values).convert(mode).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def _build_label_config(labels):
    if isinstance(labels, int):
        return {"num_labels": labels}
    return {"id2label": dict(enumerate(labels))}


def _create_seeded_model(model_class, config, seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return model_class(config).eval()
