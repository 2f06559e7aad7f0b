import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine import ConfigDict
from mmengine.registry import init_default_scope
from mmengine.structures import PixelData
from mmseg.models import SegTTAModel
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score

from mmseg_boundary.apis.ood.reference_fit import fit_reference
from mmseg_boundary.fileio.ood_reference import read_reference, write_reference
from mmseg_boundary.functional.dirichlet import opinion
from mmseg_boundary.functional.ood.detector import Detector, sample_descriptors
from mmseg_boundary.functional.ood.grouping import propagate_scores
from mmseg_boundary.functional.ood.moments import Moments
from mmseg_boundary.functional.ood.negatives import paste_negatives
from mmseg_boundary.functional.ood.novelty import Reference
from mmseg_boundary.models.decode_heads.evidential_head import EvidentialTTAModel
from mmseg_boundary.models.uncertainty import UncertaintyModel
from mmseg_boundary.utils.errors import UserError

SHAPE = (97, 131)
SLIDE = {"mode": "slide", "crop_size": (48, 64), "stride": (31, 40)}


@MODELS.register_module()
class PointwiseBackbone(torch.nn.Conv2d):
    """A 1 x 1 convolution, so that windows, padding and flips do not change its output."""

    def forward(self, inputs):
        return [super().forward(inputs)]


def build_segmentor(test_cfg=None, padding=None, channel_count=3):
    init_default_scope("mmseg")
    torch.manual_seed(0)
    head = {"type": "FCNHead", "in_channels": 8, "channels": 8, "num_classes": 3, "kernel_size": 1}
    mean_count = 3 if channel_count == 3 else 1  # OneDL's preprocessor takes no other number
    scaling = {"mean": [128] * mean_count, "std": [30] * mean_count, "test_cfg": padding}
    config = {
        "type": "EncoderDecoder",
        "data_preprocessor": {"type": "SegDataPreProcessor", **scaling},
        "backbone": {"type": "PointwiseBackbone", "in_channels": channel_count, "out_channels": 8},
        "decode_head": {"type": "EvidentialHead", "head": head},
        "test_cfg": test_cfg or {"mode": "whole"},
    }
    config["backbone"]["kernel_size"] = 1
    return MODELS.build(config | {"test_cfg": ConfigDict(config["test_cfg"])}).eval()


def make_batch(image, flip=False):
    meta = {"ori_shape": SHAPE, "img_shape": SHAPE, "flip": flip, "flip_direction": "horizontal"}
    sample = SegDataSample(metainfo=meta | {"img_path": "a.png"})
    return {"inputs": [image.flip(2) if flip else image], "data_samples": [sample]}


def stack_views(*batches):
    return {key: [batch[key] for batch in batches] for key in batches[0]}


def make_sample(seed):
    """Return a sample with three gray horizontal bands, one for each class."""
    labels = torch.arange(SHAPE[0])[None, :, None].expand(1, *SHAPE) * 3 // SHAPE[0]
    noise = torch.randint(20, (3, *SHAPE), generator=torch.Generator().manual_seed(seed))
    sample = SegDataSample(gt_sem_seg=PixelData(data=labels))
    return {"inputs": (20 + 90 * labels + noise).byte(), "data_samples": sample}


def make_ood_image():
    image = make_sample(2)["inputs"]
    truth = np.zeros(SHAPE, bool)
    image[:, 60:90, 40:80] = torch.tensor([250, 10, 200])[:, None, None]
    truth[60:90, 40:80] = True
    return image, truth


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibration")
    model = build_segmentor()
    write_reference(
        directory, fit_reference(model, [make_sample(0), make_sample(1)], 2), model.state_dict()
    )
    return str(directory)


@pytest.mark.parametrize("mode", ["slide", "padded", "flipped"])
def test_scores_match_across_inference_modes(calibration, mode):
    image, _ = make_ood_image()
    (whole,) = UncertaintyModel(build_segmentor(), calibration=calibration).test_step(
        make_batch(image)
    )
    padding = {"size_divisor": 32} if mode == "padded" else None
    model = build_segmentor(SLIDE if mode == "slide" else None, padding)
    data = (
        stack_views(make_batch(image, True), make_batch(image))
        if mode == "flipped"
        else make_batch(image)
    )
    (other,) = UncertaintyModel(model, calibration=calibration).test_step(data)
    if mode != "flipped":  # these two use spatial context, which windows truncate
        for name in ("novelty", "negatives"):
            pair = torch.stack([other.ood_scores.pop(name), whole.ood_scores[name]])
            assert pair.flatten(1).corrcoef()[0, 1] > 0.5
    for name, scores in other.ood_scores.items():
        torch.testing.assert_close(scores, whole.ood_scores[name], atol=2e-3, rtol=1e-3)
    with torch.no_grad():
        (upstream,) = model.test_step(make_batch(image))
    torch.testing.assert_close(
        other.ood_scores["vacuity"], opinion(upstream.seg_logits.data).vacuity
    )
    assert torch.equal(other.pred_sem_seg.data, upstream.pred_sem_seg.data)


@torch.no_grad()
@pytest.mark.parametrize("wrapper", [EvidentialTTAModel, UncertaintyModel])
def test_merged_prediction_is_independent_of_view_order(wrapper):
    model = build_segmentor()
    images = (make_sample(0)["inputs"], make_sample(1)["inputs"].flip(1))
    first, second, upstream = (
        model_class(model).test_step(stack_views(*map(make_batch, order)))[0]
        for model_class, order in (
            (wrapper, images),
            (wrapper, images[::-1]),
            (SegTTAModel, images),
        )
    )
    torch.testing.assert_close(first.seg_logits.data, second.seg_logits.data)
    assert torch.equal(first.pred_sem_seg.data[0], first.seg_logits.data.argmax(0))
    assert (first.pred_sem_seg.data != upstream.pred_sem_seg.data).sum() < 3  # ties, to rounding


def test_novelty_detects_ood_object_in_one_forward_pass(calibration):
    image, truth = make_ood_image()
    model = UncertaintyModel(build_segmentor(), calibration=calibration)
    passes = []
    model.module.backbone.register_forward_hook(lambda *_: passes.append(1))
    name, scores = next(iter(model.test_step(make_batch(image))[0].ood_scores.items()))
    assert (name, passes) == ("novelty", [1])
    assert average_precision_score(truth.ravel(), scores.ravel()) > 0.9


def test_mc_dropout_is_deterministic_and_restores_eval_mode():
    model = UncertaintyModel(build_segmentor(), ["mc_dropout", "entropy"])
    data = make_batch(make_sample(0)["inputs"])
    first, second = (model.test_step(data)[0].ood_scores for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.allclose(first["mc_dropout"], first["entropy"])
    assert not any(item.training for item in model.module.modules())


def test_distance_cue_matches_mahalanobis():
    torch.manual_seed(0)
    groups = torch.randint(2, (1, 20, 20), dtype=torch.uint8)
    groups[0, 0] = 255
    features = torch.randn(1, 4, 20, 20) + groups
    moments = Moments(2)
    moments.add_features(features, groups)
    reference = Reference.fit(moments, moments, lambda _, logits: logits[:, :1])
    actual = reference.compute_cues([features] * 2, features)[0, 0]
    points = torch.nn.functional.normalize(features)[0].flatten(1).T.double().numpy()
    members = [points[groups.ravel() == group] for group in (0, 1)]
    within = np.cov(np.concatenate([item - item.mean(0) for item in members]).T, bias=True)
    inverse = np.linalg.inv(within + 0.01 * np.trace(within) / 4 * np.eye(4))
    expected = cdist(points, [item.mean(0) for item in members], "mahalanobis", VI=inverse).min(1)
    assert actual.ravel().numpy() == pytest.approx(expected, abs=1e-3)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(2, 70), st.integers(2, 70), st.integers(0, 99))
def test_negatives_support_any_size_and_exclude_void(height, width, seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
    sample = (image, np.zeros((height, width), np.uint8))
    before = image.copy()
    pasted, object_map = paste_negatives(sample, [sample], rng)
    assert (pasted.shape, pasted.dtype, object_map.max()) == (image.shape, np.uint8, 1)
    assert not paste_negatives(sample, [(image, sample[1] + 255)], rng)[1].any()
    assert np.array_equal(image, before)


def test_detector_learns_nonlinear_rule_and_skips_void():
    """Objects are where two channels agree in sign, which no linear rule finds. Void is skipped."""
    rng = torch.Generator().manual_seed(0)
    signs = torch.randn(1, 2, 16, 24, generator=rng).sign()
    stages = [signs.repeat(1, 20, 1, 1), torch.randn(1, 5, 4, 6, generator=rng)]
    logits = torch.randn(1, 3, 64, 96, generator=rng)
    truth = signs[:, 0] == signs[:, 1]
    object_map = truth.byte().repeat_interleave(4, 1).repeat_interleave(4, 2)
    state = torch.get_rng_state()
    examples, on_object = sample_descriptors(stages, logits, object_map, 3000, rng)
    detector = Detector.fit(examples, on_object, rng)
    assert torch.equal(state, torch.get_rng_state())
    assert on_object.float().mean() == pytest.approx(1 / 3, abs=0.03)
    scores = detector(stages, logits)[0, 0, 2::4, 2::4]
    assert average_precision_score(truth.ravel(), scores.ravel()) > 0.95
    examples, _ = sample_descriptors(stages, logits, 255 * object_map, 300, rng)
    assert (examples[:, 0] == -examples[:, 1]).all()


def test_propagation_covers_large_object_and_keeps_small_object():
    torch.manual_seed(0)
    truth = torch.zeros(1, 1, 48, 64)
    scores = torch.zeros(1, 1, 48, 64)
    truth[..., 16:32, 20:36] = 1
    scores[..., 16:32, 20:28] = 2  # only half of the object has a high score
    scores[..., 4:10, :] = 1  # and so does some of the background
    scores[..., 40:42, 50:52] = 5
    features = torch.randn(1, 16, 48, 64) + 3 * truth * torch.randn(16, 1, 1)
    result = propagate_scores(scores, [features])[0, 0]
    assert result[18:30, 29:34].min() > result[4:10].max()
    assert result[40:42, 50:52].min() > result[16:32, 20:36].max()
    assert propagate_scores(scores, [torch.zeros_like(features)]).isfinite().all()


def test_calibration_format_1_scores_are_preserved(calibration, tmp_path):
    model = build_segmentor()
    image, _ = make_ood_image()
    with np.load(f"{calibration}/reference.npz") as file:
        arrays = {name: file[name] for name in ("weights", "whitening", "centres", "logit_scale")}
    deep, last, mean = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)
    scale = np.stack([mean[:3], np.float32([1, 2, 3])])
    arrays |= {"deep_direction": deep, "last_direction": last, "cue_scale": scale}
    np.savez(tmp_path / "reference.npz", version=1, **arrays)
    (result,) = UncertaintyModel(model, calibration=tmp_path).test_step(make_batch(image))

    with torch.no_grad():
        features = model.backbone((image[None] - 128.0) / 30)[0][0].flatten(1).T.numpy()
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    distance = cdist(features @ arrays["whitening"], arrays["centres"]).min(1)
    cues = np.c_[distance, features @ (deep + last), result.ood_scores["energy"].ravel()]
    total = ((cues - scale[0]) / scale[1]).mean(1).reshape(SHAPE)
    blur, normalizer = (gaussian_filter(x, 8, mode="constant") for x in (total, np.ones(SHAPE)))
    assert result.ood_scores["novelty"].numpy() == pytest.approx(blur / normalizer, abs=2e-3)

    np.savez(tmp_path / "reference.npz", version=3, **arrays)
    with pytest.raises(UserError, match=r"\b3\b"):
        read_reference(tmp_path, model.state_dict())


@pytest.mark.parametrize("channel_count", [1, 4])
def test_calibration_supports_any_channel_count(channel_count, tmp_path):
    model = build_segmentor(channel_count=channel_count)
    sample = make_sample(0)
    sample["inputs"] = sample["inputs"].repeat(2, 1, 1)[:channel_count]
    write_reference(tmp_path, fit_reference(model, [sample], 1), model.state_dict())
    wrapper = UncertaintyModel(model, calibration=tmp_path)
    (result,) = wrapper.test_step(make_batch(sample["inputs"]))
    assert result.ood_scores["novelty"].shape == SHAPE
    assert result.ood_scores["novelty"].std() > 0


def test_invalid_scores_inputs_and_calibrations_are_rejected(calibration, tmp_path):
    model = build_segmentor()
    with pytest.raises(UserError, match=r"'novelty'.*calibration"):
        UncertaintyModel(model, ["novelty"])
    with pytest.raises(UserError, match="'odin'"):
        UncertaintyModel(model, ["odin"])
    sample = make_sample(0)
    sample["data_samples"].gt_sem_seg.data[:] = 255
    with pytest.raises(UserError, match=r"\b1\b.*void"):
        fit_reference(model, [sample], 1)
    with pytest.raises(UserError, match=re.escape(str(tmp_path))):
        read_reference(tmp_path, model.state_dict())
    torch.nn.init.zeros_(model.backbone.bias)
    with pytest.raises(UserError, match=f"{re.escape(calibration)}.*weights"):
        UncertaintyModel(model, calibration=calibration).test_step(
            make_batch(make_sample(0)["inputs"])
        )
