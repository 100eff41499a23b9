from itertools import combinations

import numpy as np
import pytest

from stallscope.schema import CAUSES
from stallscope.schema.causes import COLOURS

# How linear RGB looks to each kind of eye: the model of Machado, Oliveira and Fernandes (2009), at full severity.
EYES = {
    "all cones": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def cielab(colour, eye):
    stored = np.frombuffer(bytes.fromhex(colour[1:]), np.uint8) / 255
    seen = np.clip(np.array(eye) @ ((stored + 0.055) / 1.055) ** 2.4, 0, 1)
    x, y, z = np.cbrt(TO_XYZ @ seen / TO_XYZ.sum(axis=1))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("eye", EYES)
def test_every_cause_has_a_colour_that_can_be_told_from_the_others(eye):
    assert list(COLOURS) == list(CAUSES)
    for one, other in combinations(CAUSES, 2):
        assert np.linalg.norm(cielab(COLOURS[one], EYES[eye]) - cielab(COLOURS[other], EYES[eye])) > 10, (one, other)
