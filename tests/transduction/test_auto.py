import numpy as np
import pytest

from napari_histo_transclip import transduce


def accuracy(probabilities, labels, tiles=slice(None)):
    return np.mean((probabilities.argmax(1) == labels)[tiles])


def test_absent_classes_are_not_painted(make_slide):
    images, texts, labels = make_slide([300, 100], n_classes=12, spread=0.6)
    assert accuracy(transduce(images, texts, "zero-shot"), labels) < 0.97
    assert accuracy(transduce(images, texts), labels) > 0.99


def test_five_tiles_survive_among_thousands(make_slide):
    images, texts, labels = make_slide([4000, 4000, 4000, 5], n_classes=9, width=256)
    assert accuracy(transduce(images, texts), labels, labels == 3) == 1


@pytest.mark.parametrize("method", ["auto", "transclip"])
def test_examples_or_support_need_no_text(make_slide, method):
    images, texts, labels = make_slide([50, 50, 50])
    tiles = [0, 50, 100]
    rest = np.delete(np.arange(150), tiles)

    marked = transduce(images, 0 * texts, method, examples={t: labels[t] for t in tiles})
    supported = transduce(images[rest], 0 * texts, method, support=(images[tiles], labels[tiles]))

    assert accuracy(marked, labels) == 1
    assert accuracy(supported, labels[rest]) == 1


def test_examples_teach_a_class_with_no_text_and_leave_the_others(make_slide):
    images, texts, labels = make_slide([100, 100, 100])
    texts[2] = 0
    assert accuracy(transduce(images, texts), labels, labels == 2) == 0
    assert accuracy(transduce(images, texts, examples={200: 2, 201: 2}), labels) == 1


def test_a_drawn_region_of_examples_does_not_swamp_a_single_one(make_slide):
    images, texts, labels = make_slide([2000, 200, 200])
    texts[1] = 0
    examples = dict.fromkeys(range(1500), 0) | {2000: 1}
    assert accuracy(transduce(images, texts, examples=examples), labels) > 0.99


def test_support_for_an_absent_class_paints_nothing(make_slide):
    images, texts, labels = make_slide([100, 100, 20])
    present = labels < 2
    result = transduce(images[present], texts, support=(images[~present], labels[~present]))
    assert accuracy(result, labels[present]) == 1


def test_positions_help_and_spare_a_thin_line_and_a_lone_tile(make_slide):
    grid = np.zeros((30, 30), int)
    grid[15:], grid[7, 2:-2], grid[(20, 22, 24, 26), (5, 12, 19, 26)] = 1, 2, 3
    positions = np.concatenate([np.argwhere(grid == label) for label in range(4)])
    images, texts, labels = make_slide(np.bincount(grid.ravel()), n_classes=8, width=128)
    blurred = labels < 2
    images[blurred] += 0.09 * np.random.default_rng(1).normal(size=images[blurred].shape)

    placed = transduce(images, texts, positions=positions)

    assert accuracy(placed, labels) > accuracy(transduce(images, texts), labels)
    assert accuracy(placed, labels, labels >= 2) == 1


def test_tiles_on_different_slides_are_not_adjacent(make_slide):
    images, texts, _ = make_slide([40, 40], spread=0.8)
    positions = np.column_stack([np.zeros(80), np.arange(80)])
    slides = ["a", "b"] * 40
    np.testing.assert_array_equal(
        transduce(images, texts, positions=positions, slides=slides),
        transduce(images, texts, slides=slides),
    )
