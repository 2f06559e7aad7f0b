"""DINO as the teacher of `LoadFeatures`, against transformers' own output."""

import numpy as np
import pytest
import torch

from mmseg_boundary.teacher.backends import load_teacher
from mmseg_boundary.teacher.settings import TeacherSettings
from mmseg_boundary.utils.errors import UserError

from ..helpers.tiny_encoders import DINO_VARIANTS, transformers, write_dino


@pytest.mark.parametrize("variant", DINO_VARIANTS)
def test_features_are_last_patch_tokens(tmp_path, variant):
    directory = write_dino(tmp_path, variant)
    image = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    pixels = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    model = transformers.AutoModel.from_pretrained(directory).eval()
    tokens = model(torch.tensor(pixels).float().permute(2, 0, 1)[None]).last_hidden_state
    teacher = load_teacher(TeacherSettings(directory), "cpu")
    actual = teacher.extract_features(image, 8)
    torch.testing.assert_close(actual.float(), tokens[0, -64:].view(8, 8, -1), atol=5e-3, rtol=0)
    assert teacher.extract_features(image[:7], 8).shape == actual.shape
    with pytest.raises(UserError, match="boxes"):
        teacher.from_boxes(torch.zeros(1, 4))
