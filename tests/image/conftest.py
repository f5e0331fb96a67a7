import pytest

from keras_bigdata.image import warp_opencv
from tests.image.helpers import write_photos


@pytest.fixture(params=["opencv", "numpy"])
def engine(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(warp_opencv, "opencv", lambda: None)
    else:
        assert warp_opencv.opencv() is not None
    return request.param


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))
