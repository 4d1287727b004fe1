import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
import gpu_check  # noqa: E402


class GpuCheckTest(unittest.TestCase):
    def verdict_after(self, last_line):
        log = Path(self.enterContext(tempfile.TemporaryDirectory()), "log")
        return gpu_check.run(gpu_check.Part("kernels", 60, ["echo", last_line]), log)[0]

    def test_a_part_whose_filter_matches_nothing_fails(self):
        self.assertEqual(self.verdict_after("[  PASSED  ] 10 tests."), "passed")
        self.assertEqual(self.verdict_after("[  PASSED  ] 0 tests."), "FAILED")
