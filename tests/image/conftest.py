import pytest

from keras_bigdata.image import warp_opencv
from tests.image.helpers import write_photos


@pytest.fixture(params=["opencv", "opencv without IPP", "numpy"])
def engine(request, monkeypatch):
    """On x86 OpenCV hands some warps to Intel's library, which is more precise than its own code."""
    ipp = warp_opencv.opencv().ipp
    before = ipp.useIPP()
    if request.param == "numpy":
        monkeypatch.setattr(warp_opencv, "opencv", lambda: None)
    elif request.param != "opencv":
        ipp.setUseIPP(False)
    yield
    ipp.setUseIPP(before)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))
