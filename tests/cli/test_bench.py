"""`pipeshard bench` checks its own results, so a run that succeeds has computed them rightly."""

import json
import os
import signal

from support import ProgramTest, live_processes, wait_until

OPS = [
    "send-recv",
    "broadcast",
    "reduce",
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "gather",
    "scatter",
    "all-to-all",
]


class BenchTest(ProgramTest):
    def bench(self, *words):
        done = self.call("bench", *words, "--json")
        lines = [json.loads(line) for line in done.stdout.splitlines()]
        self.assertTrue(all(line["median_us"] > 0 for line in lines))
        return lines

    def test_every_operation(self):
        layouts = [["--mesh", "1x3"], ["--mesh", "2x2", "--coalesce"]]
        for op in OPS:
            for layout in layouts:
                with self.subTest(op=op, layout=layout):
                    lines = self.bench(op, *layout, "--count", 25, "--bytes", 4, 1200)
                    self.assertEqual([line["bytes"] for line in lines], [4, 1200])
                    self.assertEqual(lines[0]["op"], op)

    def test_a_barrier_moves_no_data(self):
        self.assertEqual([line["bytes"] for line in self.bench("barrier", "--mesh", "2x1")], [0])
        self.assertIn("warning: a barrier", self.call("bench", "barrier", "--bytes", 8).stderr)

    def test_every_transport(self):
        for transport in ["auto", "tcp", "grpc"]:
            with self.subTest(transport):
                flags = ["--mesh", "2x1", "--transport", transport, "--bytes", "3MB"]
                (line,) = self.bench("all-reduce", *flags)
                self.assertEqual((line["hosts"], line["repetitions"]), (2, 20))
                rate = 3e6 / line["median_us"] / 1e3
                self.assertAlmostEqual(line["gigabytes_per_second"] / rate, 1, places=3)

    def test_every_type(self):
        for name in ["float64", "bfloat16", "float16", "int32", "int64", "uint8"]:
            with self.subTest(name):
                (line,) = self.bench("all-reduce", "--type", name, "--bytes", "4KiB")
                self.assertEqual(line["type"], name)

    def test_sizes_as_people_type_them(self):
        sizes = {"8": 8, "012": 12, "16B": 16, "2KiB": 2048, "2k": 2048, "1.1 kB": 1100}
        sizes |= {"1MB": 10**6, "1.5MiB": 3 << 19}
        lines = self.bench("send-recv", "--mesh", "1x1", "--bytes", *sizes)
        self.assertEqual([line["bytes"] for line in lines], list(sizes.values()))

    def test_the_table(self):
        title, heading, *rows = self.call("bench", "all-gather").stdout.splitlines()
        self.assertEqual(title, "all-gather of float32 on 1 host of 2 devices")
        self.assertIn("GB/s", heading)
        self.assertEqual([row.split()[1] for row in rows], ["B", "KiB", "MiB"])

    def test_refusals(self):
        for size in ["0", "1,024", "0.5", "8 bits", "KiB", "1e3", "9" * 30]:
            self.assert_refused(["bench", "gather", "--bytes", size], "--bytes", size)
        for mesh in ["0x1", "1x-1", "129x1", "65536x65536"]:
            self.assert_refused(["bench", "gather", "--mesh", mesh], "--mesh")
        self.assert_refused(["bench"], "OP")
        self.assert_refused(["bench", "allreduce"], "all-reduce")
        self.assert_refused(["bench", "reduce", "--bytes", 6], "not a multiple of 4")
        self.assert_refused(["bench", "reduce", "--bytes", 8, "500TiB"], " free; use a smaller")
        self.assert_refused(["bench", "reduce", "--bytes", "1GiB", "--count", 10**5], "memory")
        self.assert_refused(["bench", "barrier", "--coalesce"], "--coalesce")


class RunningBenchTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.bench = self.start(
            "bench", "all-reduce", "--mesh", "2x1", "--json", "--bytes", 8, *["16MiB"] * 100
        )
        self.bench.stdout.readline()
        self.hosts = [pid for pid, parent in live_processes().items() if parent == self.bench.pid]
        self.assertEqual(len(self.hosts), 2)

    def assert_ends_cleanly(self, status):
        _, errors = self.bench.communicate(timeout=20)
        self.assertEqual(self.bench.returncode, status, errors)
        wait_until(lambda: live_processes().keys().isdisjoint(self.hosts), seconds=5)
        return errors

    def test_a_dead_host(self):
        os.kill(max(self.hosts), signal.SIGKILL)
        self.assertRegex(self.assert_ends_cleanly(1), r"host \d was ended by signal 9")

    def test_sigterm(self):
        self.bench.terminate()
        self.assert_ends_cleanly(-signal.SIGTERM)

    def test_sigkill(self):
        self.bench.kill()
        self.assert_ends_cleanly(-signal.SIGKILL)
