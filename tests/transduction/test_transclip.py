import csv

import numpy as np
from shared_data import DATA, needs_shared

from napari_histo_transclip import transduce


@needs_shared
def test_reproduces_the_published_figures_and_labels():
    with (DATA / "clip-whurs19" / "published.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 6
    for row in rows:
        data = np.load(DATA / "clip-whurs19" / f"{row['model']}.npz")
        for method, column in (("zero-shot", "zero_shot"), ("transclip", "transclip")):
            labels = transduce(data["images"], data["texts"], method).argmax(1)
            assert abs(100 * np.mean(labels == data["labels"]) - float(row[column])) <= 0.1, row
        assert np.mean(labels == data["transclip"].argmax(1)) >= 0.998, row
