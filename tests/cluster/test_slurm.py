"""Jobs that ask a real Slurm for their nodes."""

import os
import re
import shutil
import signal
import socket
import ssl
import time
from contextlib import suppress
from pathlib import Path

from slurm_jobs import ALL_STATES, SlurmCase
from started_jobs import variables_of, words_of
from support import TINY_GPT


def processor_ticks(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])


class AllocationTest(SlurmCase):
    def queue(self, *words):
        job = self.launch(*words, "--partition", "closed")
        self.wait_for(job, lambda: "queued and waiting" in self.log.read_text())
        return job

    def test_a_sharded_pipeline_trains_as_one_device_and_gives_the_nodes_back(self):
        layout = ["--mesh", "2x2", "--stages", 2, "--shard", "tensor"]
        self.losses("train", *self.model, "--slurm", *layout, "--steps", 5)
        self.assertEqual(self.slurm.jobs(), [])
        self.assert_nodes_are_back()
        self.assertEqual(self.slurm.jobs("%T %D %C", ALL_STATES), ["COMPLETED 2 4"])
        self.assertEqual(self.steps_taken(), 5)
        self.assert_trained_as_one_device()

    def test_only_public_keys_pass_through_srun_and_workers_ask_for_a_certificate(self):
        record, wrapper = self.private / "record", self.private / "bin/srun"
        wrapper.parent.mkdir()
        tee = f"tee -a {record}"
        wrapper.write_text(f'#!/bin/sh\n{tee} | {shutil.which("srun")} "$@" 2>&1 | {tee}\n')
        wrapper.chmod(0o755)
        os.environ["PATH"] = f"{wrapper.parent}:{os.environ['PATH']}"
        self.train(*self.two_nodes)
        text = record.read_text()
        self.assertEqual(set(re.findall(r"BEGIN ([A-Z ]+)", text)), {"CERTIFICATE", "PUBLIC KEY"})
        words = {word for word in text.split() if re.fullmatch(r"[0-9a-f]{32,}", word)}
        (digest,) = words  # The token itself would be shorter.
        self.assertEqual(len(digest), 64)

        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        host, port = re.search(r"listening (\S+):(\d+)", text).groups()
        with context.wrap_socket(socket.create_connection((host, port), timeout=60)) as connection:
            self.assertIn(b"pipeshard authority", connection.getpeercert(binary_form=True))
            with suppress(ssl.SSLError, ConnectionError):
                self.assertEqual(connection.recv(9), b"")

    def test_no_allocation_exists_while_compiling(self):
        model = ["gpt:layers=12,hidden=64,heads=4,seq=8", "--data", self.book]
        job = self.launch("train", *model, "--slurm", "--mesh", "2x4", "--partition", "closed")
        self.wait_for(job, lambda: self.slurm.jobs(states=ALL_STATES))
        at_request = processor_ticks(job.pid)
        self.wait_for(job, lambda: "queued and waiting" in self.log.read_text())
        self.slurm.run("scontrol", "update", "PartitionName=closed", "State=UP")
        self.wait_for(job, self.workers)
        # Compiling is nearly all the work that a launcher does before its workers start.
        self.assertGreater(at_request, 0.5 * processor_ticks(job.pid))

    def test_a_model_that_does_not_compile_asks_for_nothing(self):
        words = ["train", *self.model, *self.two_nodes, "--device-memory", "1KiB"]
        self.assert_refused(words, "memory")
        self.assertEqual(self.slurm.jobs(states=ALL_STATES), [])

    def test_the_request_is_the_plans_and_the_users(self):
        self.call("compile", TINY_GPT, "--mesh", "1x1", "--device", "cuda", "-o", "plan")
        account = "-a $(b) 'c'"
        flags = ["--account", account, "--time", "1:02:00", "--slurm-option=--comment=d; e"]
        self.queue("run", "plan", "--data", self.book, "--slurm", *flags)
        (request,) = self.slurm.jobs("%P|%a|%l|%k|%D|%C|%b|%m")
        self.assertRegex(request, r"\|1\|4\|gres:gpu:1\|\d+[MG]$")
        self.assertEqual(request.split("|")[:4], ["closed", account, "1:02:00", "d; e"])

    def test_workers_get_the_gpus_and_the_interface(self):
        self.train(*self.two_nodes, "--gpus-per-node", "fake:1", "--interface", "lo")
        for node in ("n1", "n2"):
            worker = self.worker_on(node)
            self.assertEqual(variables_of(worker)["CUDA_VISIBLE_DEVICES"], "0")
            self.assertIn("--interface=lo", words_of(worker, "cmdline"))

    def test_time_in_the_queue_counts_against_no_deadline(self):
        job = self.queue("train", *self.model, *self.two_nodes, "--steps", 2, "--timeout", 8)
        time.sleep(9)
        self.slurm.run("scontrol", "update", "PartitionName=closed", "State=UP")
        self.assert_ends(job, 0)
        self.assertEqual(self.steps_taken(), 2)

    def test_an_interrupted_or_killed_launcher_leaves_the_queue(self):
        for number in (signal.SIGINT, signal.SIGKILL):
            job = self.queue("train", *self.model, *self.two_nodes)
            job.send_signal(number)
            self.assert_ends(job, -number)
            self.assert_nodes_are_back()

    def test_a_refusal_is_in_the_words_of_slurm(self):
        job = self.launch("train", *self.model, *self.two_nodes, "--partition", "absent")
        self.assert_ends(job, 1, "invalid partition specified: absent")
        words = ["train", *self.model, *self.two_nodes]
        self.assert_refused([*words, "--slurm-option=true"], "not an option of salloc")
        self.assert_refused(["train", *self.model, "--slurm"], "--slurm needs --mesh")

    def test_the_nodes_go_back_after_a_failed_start(self):
        job = self.launch("train", *self.model, *self.two_nodes, "--interface", "absent0")
        self.assert_ends(job, 1, "(n1)", "(n2)", "absent0")
        self.assert_nodes_are_back()

    def test_the_nodes_go_back_after_a_killed_worker(self):
        job = self.train(*self.two_nodes)
        os.kill(self.worker_on("n2"), signal.SIGKILL)
        self.assert_ends(job, 1, "the worker of host 1 ")
        self.assert_nodes_are_back()

    def test_the_nodes_go_back_after_a_killed_launcher(self):
        self.train(*self.two_nodes).kill()
        self.assert_nodes_are_back()
