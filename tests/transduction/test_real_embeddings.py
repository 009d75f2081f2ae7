"""The figures that `auto` must keep, on the tasks of the accuracy benchmark."""

import importlib
from pathlib import Path

import pytest
from shared_data import needs_shared

pytestmark = needs_shared


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("transduction_accuracy")


def test_single_slides_are_right_and_no_worse_calibrated_than_zero_shot(benchmark):
    scores = benchmark.measure(benchmark.tasks.single_slides(0), ["zero-shot", "auto"])

    targets = {"one": 94, "few": 93, "many": 94.5, "all": 96.5, "patients": 67}
    for name, target in targets.items():
        auto, zero_shot = scores[name, "auto"], scores[name, "zero-shot"]
        assert auto.accuracy >= target, name
        assert auto.ece <= zero_shot.ece, name
        assert auto.auroc >= zero_shot.auroc, name
    assert scores["focus", "auto"].accuracy >= 88


def test_a_lesion_survives_at_slide_size(benchmark):
    scores = benchmark.measure(benchmark.tasks.lesions(0, size=1000), ["auto"])
    assert scores["lesion", "auto"].accuracy >= 88


def test_examples_reach_their_targets_without_swamping(benchmark):
    scores = benchmark.measure(benchmark.tasks.examples(0), ["auto, no options", "auto"])

    for count, target in ((1, 83), (3, 89), (5, 92)):
        assert scores[f"{count} per class", "auto"].accuracy >= target
    others = "3 of one class: other classes"
    assert scores[others, "auto"].accuracy >= scores[others, "auto, no options"].accuracy - 2
    assert scores["support", "auto"].accuracy > scores["support", "auto, no options"].accuracy


def test_a_free_slide_gains_no_tumour_beside_a_full_one(benchmark):
    scores = benchmark.measure(benchmark.tasks.pairs_of_slides(), ["zero-shot", "auto"])
    assert scores["free slide", "auto"].tumour < min(2, scores["free slide", "zero-shot"].tumour)
    assert scores["tumour slide", "auto"].tumour > 85


def test_a_supervised_model_is_not_hurt(benchmark):
    scores = benchmark.measure(benchmark.tasks.supervised(), ["zero-shot", "auto"])
    assert scores["supervised", "auto"].accuracy >= scores["supervised", "zero-shot"].accuracy


def test_lone_tiles_are_found_as_often_as_by_zero_shot(benchmark):
    mosaics = (task for seed in range(3, 8) for task in benchmark.tasks.mosaics(seed))
    scores = benchmark.measure(mosaics, ["zero-shot", "auto"])
    assert scores["lone tiles", "auto"].accuracy >= scores["lone tiles", "zero-shot"].accuracy
    assert scores["all tiles", "auto"].accuracy >= scores["all tiles", "zero-shot"].accuracy + 7


def test_other_takes_unlisted_scenes_and_leaves_the_typed_ones(benchmark):
    scores = benchmark.measure(benchmark.tasks.open_sets(0), ["auto"])
    assert scores["typed", "auto"].other <= 10
    assert scores["unlisted", "auto"].other >= 90
