"""A short fault campaign, and damage that each of its checks must find."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import fault_checks as checks
from cluster_support import ClusterTest, require_namespaces
from fault_job import HANG_SECONDS, SAVE_EVERY, STEPS, Reference, WatchedJob
from fault_run import FAULTS, draw, run
from support import PROGRAM, read_metrics


class CampaignTest(ClusterTest):
    def setUp(self):
        super().setUp()
        require_namespaces()
        self.reference = Reference(Path(PROGRAM), self.folder)

    def test_jobs_survive_each_kind_of_fault(self):
        draws = [draw(seed=1, index=index) for index in range(len(FAULTS))]
        folders = [self.folder / drawn.fault for drawn in draws]
        with ThreadPoolExecutor(len(draws)) as pool:
            outcomes = list(pool.map(run, [self.reference] * len(draws), draws, folders))
        for drawn, folder, outcome in zip(draws, folders, outcomes, strict=True):
            with self.subTest(drawn):
                self.assertIsNone(outcome.violation, (folder / "launcher.log").read_text())

    def start_job(self):
        folder = self.folder / "job"
        folder.mkdir()
        stack = self.enterContext(ExitStack())
        job = WatchedJob(stack, self.reference, folder, (2, 1), "--stages 2", has_daemons=True)
        job.take_over_begun_run()
        job.launch()
        return job

    def assert_finds(self, what, check, *arguments):
        self.assertRaisesRegex(checks.Violation, what, check, *arguments)

    def test_checks_find_damaged_results(self):
        job = self.start_job()
        self.assertEqual(job.launcher.wait(HANG_SECONDS), 0)
        losses = self.reference.losses
        checks.check_losses(job.metrics, losses)
        checks.check_checkpoints(PROGRAM, job.checkpoints, STEPS)

        begun = checks.whole_lines(self.reference.begun / job.metrics.name)
        checks.check_not_repeated(job.metrics, begun)
        self.assert_finds("went back", checks.check_not_repeated, self.metrics, begun)

        lines = read_metrics(job.metrics)
        wrong = lines[9] | {"loss": lines[9]["loss"] * 1.001}
        for middle in ([], [lines[9], lines[9]], [wrong]):
            changed = [*lines[:9], *middle, *lines[10:]]
            job.metrics.write_text("".join(json.dumps(line) + "\n" for line in changed))
            self.assert_finds("wrong result", checks.check_losses, job.metrics, losses)

        arguments = (checks.check_checkpoints, PROGRAM, job.checkpoints)
        newest = job.checkpoints / f"step-{STEPS:08}"
        tiles = newest / "host-1.safetensors"
        tiles.write_bytes(tiles.read_bytes()[:-4096] + bytes(4096))
        self.assert_finds("lost checkpoint", *arguments, STEPS)
        shutil.rmtree(newest)
        self.assert_finds("has none of step", *arguments, STEPS)
        (job.checkpoints / "step-00000001.damaged").mkdir()
        self.assert_finds("damaged", *arguments, STEPS - SAVE_EVERY)

    def test_checks_find_a_hang_a_stray_process_and_a_daemon_out_of_service(self):
        job = self.start_job()
        os.kill(job.launcher.pid, signal.SIGSTOP)
        self.assert_finds("hang", checks.wait_for, job.has_ended, 0.1, "end of the job")
        job.launcher.kill()
        job.launcher.wait()

        nodes = [*job.network.hosts, job.network.launcher]
        daemons = [daemon.process.pid for daemon in job.daemons]
        checks.check_processes(nodes, daemons, HANG_SECONDS)
        subprocess.run([*nodes[0].enter, "sh", "-c", "sleep 600 &"], check=True)
        self.assert_finds("stray process", checks.check_processes, nodes, daemons, 0)
        job.daemons[1].kill()
        self.assert_finds("ended daemon", checks.check_processes, nodes, daemons, 0)
        self.assert_finds("not free", checks.check_serves, job.run_next_job, 0)
