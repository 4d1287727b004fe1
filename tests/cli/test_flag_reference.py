import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/flags.md"


class FlagReferenceTest(unittest.TestCase):
    def test_the_page_is_what_the_script_makes(self):
        words = [sys.executable, ROOT / "scripts/flag_reference.py", os.environ["PIPESHARD"]]
        self.assertEqual(subprocess.check_output(words, text=True), PAGE.read_text())

    def test_it_has_every_flag(self):
        page = PAGE.read_text()
        for command in re.findall(r"^\| `([a-z]+)` \|", page, re.M):
            text = subprocess.check_output([os.environ["PIPESHARD"], command, "--help"], text=True)
            for flag in set(re.findall(r"^  (?:-o,)?(--[a-z-]+)", text, re.M)):
                self.assertRegex(page, rf"{flag}[ `][^\n]*\| [a-z, ]*\b{command}\b")
