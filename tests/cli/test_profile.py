"""`pipeshard profile`, and plans that are made from its file."""

import re

from support import TINY_GPT, ProgramTest


def figures(text, name):
    return [float(value) for value in re.findall(rf"^\s*{name}: (\S+)$", text, re.MULTILINE)]


class ProfileTest(ProgramTest):
    def test_a_plan_is_timed_by_the_measured_figures(self):
        self.call("profile", "--mesh", "2x1", "-o", "machine")
        text = (self.folder / "machine").read_text()
        self.assertEqual(figures(text, "count"), [2])
        measured = self.plan(TINY_GPT, "--cluster", "machine", "--stages", "2")
        (self.folder / "slower").write_text(text.replace("hosts {", "hosts { speed: 0.001", 1))
        slower = self.plan(TINY_GPT, "--cluster", "slower", "--stages", "2")
        self.assertEqual(measured["devices"], 2)
        self.assertGreater(slower["predicted_step_seconds"], measured["predicted_step_seconds"])

    def test_a_cluster_keeps_its_addresses(self):
        path = self.folder / "machine"
        path.write_text('hosts { address: "127.0.0.1:7117" devices: 1 }')
        done = self.call("profile", "--cluster", path, "-o", path)
        self.assertIn("not the hosts at those addresses", done.stderr)
        self.assertIn('address: "127.0.0.1:7117"', path.read_text())

    def test_a_cluster_keeps_its_hosts_and_gets_new_figures(self):
        path = self.folder / "machine"
        path.write_text(
            "hosts { devices: 2 memory_gib: 3 float32_tflops: 1e6 }\n"
            "hosts { devices: 1 }\n"
            "inside_host { gigabytes_per_second: 1e6 }\n"
            "between_hosts { gigabits_per_second: 1e6 }\n"
            "step_overhead_microseconds: 1e8\n"
        )
        self.call("profile", "--cluster", path, "-o", path)
        text = path.read_text()
        self.assertEqual(figures(text, "devices"), [2, 1])
        self.assertEqual(figures(text, "memory_gib"), [3, 0])
        names = "float32_tflops|giga(?:bytes|bits)_per_second|step_overhead_microseconds"
        replaced = figures(text, f"(?:{names})")
        self.assertEqual(len(replaced), 5)
        self.assertLess(max(replaced), 1e6)

    def test_what_cannot_be_measured_is_refused_at_once(self):
        (self.folder / "typo").write_text("hosts {\n  device: 2\n}")
        self.assert_refused(["profile", "--cluster", "typo", "-o", "out"], "typo: line 2")
        self.assert_refused(["profile", "--mesh", "1x1000", "-o", "out"], "256 devices")
        self.assert_refused(["profile", "-o", "missing/out"], "cannot write missing/out")
