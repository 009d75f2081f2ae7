import numpy as np
import pytest


def _make_slide(sizes, *, n_classes=None, width=64, spread=0.3, prompt_error=0.5, seed=0):
    """Return CLIP-like (images, texts, labels), with `sizes[k]` tiles of class k."""
    rng = np.random.default_rng(seed)

    def directions(count):
        return rng.standard_normal((count, width), np.float32) / width**0.5

    centres = directions(n_classes or len(sizes))
    labels = np.repeat(np.arange(len(sizes)), sizes)
    images = directions(1) + 0.4 * centres[labels] + spread * directions(len(labels))
    texts = directions(1) + 0.1 * (centres + prompt_error * directions(len(centres)))
    return images, texts, labels


@pytest.fixture(scope="session")
def make_slide():
    return _make_slide
