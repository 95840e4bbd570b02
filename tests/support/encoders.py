"""Tiny text and photo encoders, saved as an operator would provide them."""

from tests.support.tiny_models import build_image_classifier, build_text_classifier, save_classifier


def save_tiny_encoders(directory):
    """Save an encoder in each of the subdirectories `text` and `photo`, and return `directory`."""
    save_classifier(build_text_classifier(num_hidden_layers=3), directory / "text")
    save_classifier(build_image_classifier(num_hidden_layers=3), directory / "photo")
    return directory
