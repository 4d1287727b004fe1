"""A short run of benchmarks/soak.py."""

import subprocess
import sys
import unittest
from pathlib import Path

from support import PROGRAM

SOAK = Path(__file__).resolve().parents[2] / "benchmarks/soak.py"


class SoakTest(unittest.TestCase):
    def test_a_daemon_is_flat_from_job_to_job(self):
        words = [sys.executable, SOAK, "--program", PROGRAM, "--jobs", "45", "--steps", "0"]
        done = subprocess.run(words, capture_output=True, text=True, check=False, timeout=600)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertEqual(done.stdout.count("45 jobs"), 2)
