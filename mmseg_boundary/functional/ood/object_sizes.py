"""How well anomalous objects are detected, by their size."""

from __future__ import annotations

import cv2
import numpy as np

#: The bounds between size ranges, in pixels. An object's size is the square root of its area.
SIZE_BOUNDS = (10, 20, 40, 80, 160)


def count_detections(labels: np.ndarray, flagged: np.ndarray) -> np.ndarray:
    """Count the connected components of label 1, and how much of them is `flagged`.

    Returns:
        (size ranges, 4) counts: objects that are at least half flagged, objects, flagged pixels of
        objects, and pixels of objects.
    """
    is_anomalous = labels == 1
    _, components = cv2.connectedComponents(is_anomalous.view(np.uint8), connectivity=8)
    object_ids = components[is_anomalous] - 1
    areas = np.bincount(object_ids)
    flagged_areas = np.bincount(object_ids, flagged[is_anomalous])
    ranges = np.digitize(areas, np.square(SIZE_BOUNDS))
    columns = 2 * flagged_areas >= areas, np.ones(len(areas)), flagged_areas, areas
    sums = [np.bincount(ranges, column, len(SIZE_BOUNDS) + 1) for column in columns]
    return np.column_stack(sums).astype(np.int64)
