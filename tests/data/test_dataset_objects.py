"""Data sets that are Python objects."""

import numpy as np
import pytest
from dataset_files import EXPECTED, IMAGES, INDICES, LABELS, open_data, read_labels
from PIL import Image

from pguide_jax import PGuideError

ARRAY = np.stack(IMAGES)
PAIRS = list(zip(IMAGES, LABELS, strict=True))


class NamedClasses(list):
    classes = ("cat", "dog")


class RandomFlips(list):
    rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return np.eye(8)[:, :: self.rng.choice([1, -1])], 0


OBJECTS = {
    "arrays": (ARRAY, np.array(LABELS)),
    "NCHW floats": (ARRAY.transpose(0, 3, 1, 2) / 255, LABELS),
    "grayscale": (ARRAY[..., 0], np.array(LABELS, "S")[:, None]),
    "pairs": PAIRS,
    "dictionaries": [{"img": image, "id": 5, "Label": label} for image, label in PAIRS],
    "Pillow images": NamedClasses(
        (Image.fromarray(image).resize((20, 9 + label)).convert("RGBA"), label)
        for image, label in zip(IMAGES, INDICES, strict=True)
    ),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_object_has_the_expected_images_and_labels(name):
    assert read_labels(open_data(OBJECTS[name]).train) == EXPECTED


def test_dictionary_of_splits_and_unlabeled_array():
    data = open_data({"test": PAIRS[6:], "train": PAIRS[:6]})
    assert read_labels(data.held_out) == {6: "dog", 7: "dog"}
    assert len(data.train) == 6
    assert open_data(ARRAY).train.class_names == ("unlabeled",)


def test_fingerprint_depends_on_every_pixel_and_label():
    changed = ARRAY.copy()
    changed[5, 3, 3] += 1
    objects = [PAIRS, (ARRAY, LABELS), (changed, LABELS), (ARRAY, LABELS[::-1])]
    expected, *others = (open_data(dataset).train.fingerprint for dataset in objects)
    assert [fingerprint == expected for fingerprint in others] == [True, False, False]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (iter(PAIRS), "__getitem__"),
        ([], "length 0"),
        ((ARRAY, LABELS[:3]), "8 and 3"),
        ((ARRAY / 127.5 - 1, LABELS), "from -1"),
        ((ARRAY, np.linspace(0.5, 1, 8)), "item 0"),
        ([*PAIRS, ("a.png", "cat")], "[Ii]tem 8"),
        ({"images": ARRAY, "labels": LABELS}, "keys"),
        ([{"image": x, "id": i, "breed": y} for i, (x, y) in enumerate(PAIRS)], "label_column"),
        ({"train": NamedClasses([(IMAGES[0], -1)]), "test": PAIRS}, "label_source"),
        ({"train": PAIRS, "test": NamedClasses([(IMAGES[0], 0)])}, "class names"),
        (RandomFlips(PAIRS), "data.flip"),
    ],
)
def test_invalid_object_is_rejected(dataset, message):
    with pytest.raises(PGuideError, match=message):
        open_data(dataset)
