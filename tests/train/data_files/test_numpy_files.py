import numpy as np
import pytest

import crossckpt
from crossckpt.train.sources import read_data

X, Y = np.asfortranarray(np.arange(24, dtype=">f4").reshape(4, 2, 3)), np.arange(4)


def test_every_way_to_give_npy_files_maps_them(tmp_path):
    for name, array in {"x": X, "y": Y, "inputs": X}.items():
        np.save(tmp_path / f"{name}.npy", array)
    np.savez(tmp_path / "both.npz", x=X, y=Y)
    ways = [(tmp_path, None), (tmp_path / "x.npy", None), (tmp_path / "both.npz", None)]
    for path, label in [*ways, (tmp_path / "inputs.npy", str(tmp_path / "y.npy"))]:
        arrays = read_data(path, label=label).arrays
        assert (arrays["x"].tolist(), arrays["y"].tolist()) == (X.tolist(), Y.tolist())
        assert not arrays["x"].flags.owndata and not arrays["x"].flags.writeable
    with pytest.raises(crossckpt.UsageError, match="--label"):
        read_data(tmp_path / "inputs.npy")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_changed_byte_is_caught_or_harmless(tmp_path, save):
    path = tmp_path / "data.npz"
    save(path, x=X, y=Y)
    whole, caught = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x21]) + whole[place + 1 :])
        try:
            arrays = read_data(path).arrays
        except crossckpt.CrossckptError:
            caught += 1
        else:
            assert all(each.tolist() in (X.tolist(), Y.tolist()) for each in arrays.values())
    assert caught > len(whole) / 2


def test_pickled_objects_and_a_short_file_are_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}]), y=Y)
    with pytest.raises(crossckpt.UnreadableError, match=r"'x'.*pickled"):
        read_data(tmp_path / "objects.npz")
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-4])
    with pytest.raises(crossckpt.UnreadableError, match="96 bytes, and 92 follow"):
        read_data(tmp_path / "x.npy")
