"""Inputs of the kinds that people have reported against other libraries."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import bench
from bench.loading.image_folders import find_images
from bench.loading.weight_files import load_weights

COLOURS = ["red", "green", "blue"]


class Brightest(nn.Module):
    def forward(self, x):
        return 10 * x.mean((2, 3))


def folder(root, names=COLOURS):
    for name in names:
        (root / name).mkdir(parents=True)
        pixel = 200 * (np.array(COLOURS) == name)
        for index in range(2):
            Image.fromarray(np.full((6, 6, 3), pixel + index, np.uint8)).save(root / name / f"{index}.png")
    return root


def natural(data):
    return bench.evaluate(Brightest(), data, eps=0.01, attacks=["fgsm"], class_names=COLOURS).natural


def test_labels_follow_class_to_idx_and_not_the_list_of_classes(tmp_path):
    class Renumbered(ImageFolder):
        def find_classes(self, directory):
            return sorted(COLOURS), {"green": 0, "red": 1, "blue": 2}

    assert natural(Renumbered(folder(tmp_path), ToTensor())) == 1


def test_joined_data_sets_keep_their_classes_or_are_refused(tmp_path):
    whole = ImageFolder(folder(tmp_path / "a"), ToTensor())
    assert natural(ConcatDataset([whole, whole])) == 1
    with pytest.raises(bench.BenchError, match="number different classes"):
        natural(ConcatDataset([whole, ImageFolder(folder(tmp_path / "b", COLOURS[:2]), ToTensor())]))


@pytest.mark.parametrize("resets_on_another_size", [False, True])
def test_a_model_that_keeps_state_is_refused_with_that_cause(resets_on_another_size):
    class Leaky(Brightest):
        potential = torch.zeros(())

        def forward(self, x):
            if resets_on_another_size and self.potential.shape != (len(x), 3):
                self.potential = torch.zeros(())
            self.potential = 0.9 * self.potential.detach() + super().forward(x)
            return self.potential

    with pytest.raises(bench.BenchError, match="keeps state from one call to the next, in 'potential'"):
        bench.evaluate(Leaky(), torch.rand(9, 3, 6, 6), [0, 1, 2] * 3, eps=0.01)


def test_a_weight_that_the_model_has_no_place_for_is_refused_at_any_depth(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict() | {"gain": torch.ones(())}, tmp_path / "weights.pt")
    with pytest.raises(bench.BenchError, match="no place for gain"):
        load_weights(nn.Linear(2, 2), str(tmp_path / "weights.pt"))


def test_a_test_split_without_class_folders_is_named(tmp_path):
    folder(tmp_path / "train")
    folder(tmp_path / "val", ["images"])
    with pytest.raises(bench.BenchError, match="in 'images', which is none of the classes"):
        find_images(tmp_path)
