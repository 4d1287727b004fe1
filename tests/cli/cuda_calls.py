"""PyTorch's calls on the stand-in for a GPU."""

import test_aten_calls


class CallsOnGpusTest(test_aten_calls.CallsTest):
    device = ["--device", "cuda"]
