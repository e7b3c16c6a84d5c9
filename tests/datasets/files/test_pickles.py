import io
import os
import pickle

import numpy as np
import pytest
import torch

from metaloom.datasets.files.pickles import unpickle


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_arrays_and_tensors_come_back_as_they_were(tmp_path, protocol):
    grid = np.arange(12).reshape(3, 4)
    content = [grid.astype("f4"), grid.T, grid[:, ::2], grid.astype(">f8"), torch.tensor(grid)[1:]]
    scalars = [np.int64(3), np.float32(0.5), np.str_("Jab")]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([content, scalars], protocol))
    arrays, numbers = unpickle(tmp_path / "a.pkl")
    assert [array.tolist() for array in arrays] == [array.tolist() for array in content]
    assert numbers == [3, 0.5, "Jab"]


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("inside_a_tensor", [False, True])
def test_code_is_refused_and_not_run(tmp_path, inside_a_tensor):
    content = Calls(os.mkdir, str(tmp_path / "ran"))
    if inside_a_tensor:
        torch.save(content, inner := io.BytesIO(), _use_new_zipfile_serialization=False)
        content = Calls(torch.storage._load_from_bytes, inner.getvalue())
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(pickle.UnpicklingError, match=r"GLOBAL \w+\.mkdir"):
        unpickle(tmp_path / "a.pkl")
    assert not (tmp_path / "ran").exists()


def test_an_array_of_objects_is_refused(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(np.array([{}, 1], dtype=object)))
    with pytest.raises(pickle.UnpicklingError, match=r"numpy\.object_"):
        unpickle(tmp_path / "a.pkl")
