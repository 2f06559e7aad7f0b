import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import label

from mmseg_boundary.functional.ood.object_sizes import SIZE_BOUNDS, count_detections


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 25), st.sampled_from([0, 0.2, 0.6]))
def test_counts_match_naive_loop(seed, block_size, anomaly_fraction):
    rng = np.random.default_rng(seed)
    blocks = rng.choice([0, 1, 255], (9, 12), p=[0.9 - anomaly_fraction, anomaly_fraction, 0.1])
    labels = blocks.astype(np.uint8).repeat(block_size, 0).repeat(block_size, 1)
    flagged = rng.random(labels.shape) < 0.5
    expected = np.zeros((len(SIZE_BOUNDS) + 1, 4), int)
    components, count = label(labels == 1, np.ones((3, 3)))
    for index in range(1, count + 1):
        pixels = flagged[components == index]
        row = sum(len(pixels) ** 0.5 >= bound for bound in SIZE_BOUNDS)
        expected[row] += pixels.mean() >= 0.5, 1, pixels.sum(), len(pixels)
    np.testing.assert_array_equal(count_detections(labels, flagged), expected)
