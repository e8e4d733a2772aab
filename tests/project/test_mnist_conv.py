import pytest

import mnist_conv


@pytest.mark.parametrize("arguments", [[], ["--no-optimize"]], ids=str)
def test_reaches_95_percent(fast_auto, arguments):
    assert mnist_conv.main(arguments) >= 0.95
