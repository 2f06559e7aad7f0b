import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import distance_transform_edt, label

from mmseg_boundary.functional.refinement import find_disagreements, refine_labels

VOID = 255


def build_probabilities(classes, num_classes=3):
    return np.where(classes == np.arange(num_classes)[:, None, None], 0.9998, 1e-4).astype("f4")


def draw_image(classes):
    return np.dstack([classes * 100] * 3)


def build_blocks(seed, values):
    return np.random.default_rng(seed).choice(np.uint8(values), (5, 6)).repeat(7, 0).repeat(5, 1)


def test_boundary_moves_and_gap_closes_but_errors_and_wide_void_stay():
    truth = np.zeros((60, 90), np.uint8)
    truth[:, 30:] = 1
    coarse = truth.copy()
    coarse[:20, 30:32] = 0  # a displaced boundary
    coarse[30:, 26:33] = VOID  # a gap
    coarse[5:15, 60:70] = 2  # a wrong class
    coarse[30:, 60:] = VOID  # an unlabeled object
    refined = refine_labels(coarse, build_probabilities(truth), draw_image(truth), 3)
    np.testing.assert_array_equal(refined[:, :50], truth[:, :50])
    assert (refined[8:12, 63:67] == 2).all()
    assert (refined[34:, 60:] == VOID).all()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.floats(1, 4))
def test_changes_stay_near_labels_of_the_new_class(seed, tolerance):
    labels = build_blocks(seed, [0, 1, 2, VOID])
    probabilities = build_probabilities(build_blocks(seed + 1, [0, 1, 2, 3]), 4)
    refined = refine_labels(
        labels, probabilities, draw_image(build_blocks(seed + 2, [0, 1])), tolerance
    )
    assert (refined[labels != VOID] < 3).all()
    for index in np.unique(refined[refined != VOID]):
        distances = distance_transform_edt(labels != index)
        limits = np.where(labels == VOID, 4 * tolerance, tolerance) + 1e-4
        assert (distances <= limits)[refined == index].all()
    unchanged = refine_labels(labels, build_probabilities(labels), draw_image(labels), tolerance)
    np.testing.assert_array_equal(unchanged[labels != VOID], labels[labels != VOID])


def test_all_void_labels_stay_void():
    labels = np.full((9, 9), VOID, np.uint8)
    probabilities = build_probabilities(labels * 0)
    assert (refine_labels(labels, probabilities, draw_image(labels), 2) == VOID).all()
    assert find_disagreements(labels, probabilities, 1, 5) == []


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 999))
def test_disagreements_match_naive_components(seed):
    labels = build_blocks(seed, [0, 1, 2, VOID])
    predictions = build_blocks(seed + 1, [0, 1, 2])
    expected = []
    for true, predicted in ((a, b) for a in range(3) for b in range(3) if a != b):
        components, count = label((labels == true) & (predictions == predicted), np.ones((3, 3)))
        for rows, columns in (np.nonzero(components == n + 1) for n in range(count)):
            box = columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1
            expected += [(true, predicted, len(rows), *box)] * (len(rows) >= 36)
    actual = find_disagreements(labels, build_probabilities(predictions), 36, 99)
    assert sorted(region[1:] for region in actual) == sorted(expected)
    expected_scores = sorted((np.log(9998) * region[2] ** 0.5 for region in expected), reverse=True)
    assert [region.score for region in actual] == pytest.approx(expected_scores, rel=1e-4)
