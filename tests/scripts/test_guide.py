import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def words_of(code):
    return " ".join(code.split())


class GuideTest(unittest.TestCase):
    def test_its_code_is_from_the_examples_which_are_compiled(self):
        examples = words_of("".join(path.read_text() for path in ROOT.glob("examples/*.cc")))
        blocks = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.S)
        self.assertGreater(len(blocks), 3)
        self.assertEqual([block for block in blocks if words_of(block) not in examples], [])
