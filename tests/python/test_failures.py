"""Checkpoints, restarts, interrupts and kills."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from support import DATA, PIPELINE, TestCase, adamw, eager_step, kill_a_worker, mlp, plan_for, rows
from torch.utils.data import DataLoader, StackDataset

import pipeshard

KILLED_SCRIPT = """
import os, time, support
model = support.mlp()
job = support.plan_for(model, support.sgd(model)).launch()
child = os.fork()
if child:
    print(child, *support.workers_of(os.getpid()), flush=True)
time.sleep(60)
"""


class Script:
    """Three epochs of three batches, with a shuffling loader that forks and two schedules."""

    def __init__(self):
        self.model = mlp()
        self.optimizer = adamw(self.model)
        self.each_step = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.each_epoch = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2], 0.5)
        self.loader = DataLoader(StackDataset(**rows(20)[0]), 8, shuffle=True, num_workers=1)
        self.losses = {}

    def train(self, layout=PIPELINE, after=lambda step: None, **options):
        stateful = {"step": self.each_step, "epoch": self.each_epoch}
        plan = plan_for(self.model, self.optimizer, layout=layout)
        with plan.launch(stateful=stateful, **options) as job:
            for _ in range(3):
                for batch in job.batches(self.loader):
                    result = job.step(batch)
                    self.losses[result.step] = result.loss
                    after(result.step)
                    self.each_step.step()
                self.each_epoch.step()

    def train_eagerly(self):
        for _ in range(3):
            for batch in self.loader:
                self.losses[len(self.losses) + 1] = eager_step(self.model, self.optimizer, batch)
                self.each_step.step()
            self.each_epoch.step()
        return self


class FailuresTest(TestCase):
    def setUp(self):
        self.folder = self.enterContext(tempfile.TemporaryDirectory())
        self.enterContext(self.assertLogs("pipeshard", logging.WARNING))

    def assert_unbroken(self, script, losses):
        unbroken = Script().train_eagerly()
        self.assert_same(losses, unbroken.losses)
        self.assert_same(script.model, unbroken.model)

    def test_an_interrupted_run_resumes_on_another_mesh(self):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have it ignored.
        first = Script()
        with self.assertRaises(KeyboardInterrupt):
            first.train(
                checkpoint=self.folder,
                after=lambda step: step == 5 and signal.raise_signal(signal.SIGINT),
            )
        second = Script()
        second.train(DATA, checkpoint=self.folder, resume=True)
        self.assertEqual(min(second.losses), 6)
        self.assert_unbroken(second, first.losses | second.losses)

    def test_restarts_rewind_the_loader_and_the_schedules(self):
        kills = {1, 5}

        def kill_once(step):
            if step in kills:
                kills.remove(step)
                kill_a_worker()

        script = Script()
        script.train(checkpoint=self.folder, checkpoint_every=4, max_restarts=2, after=kill_once)
        script.losses.pop(0)
        self.assert_unbroken(script, script.losses)

    def test_a_restart_without_batches_names_the_step(self):
        model, batch = mlp(), rows(8)[0]
        plan = plan_for(model, adamw(model))
        with plan.launch(checkpoint=self.folder, checkpoint_every=2, max_restarts=1) as job:
            losses = [job.step(batch).loss for _ in range(3)]
            kill_a_worker()
            self.assertRaisesRegex(pipeshard.RestartedError, "step 3", job.step, batch)
            self.assertEqual(job.step(batch).loss, losses[2])

    def test_after_a_failure_the_model_has_the_newest_checkpoint(self):
        ours, theirs, batch = mlp(), mlp(), rows(8)[0]
        optimizer, reference = adamw(ours), adamw(theirs)
        plan = plan_for(ours, optimizer, layout=DATA)
        with (
            self.assertRaises(RuntimeError),
            plan.launch(checkpoint=self.folder, checkpoint_every=2) as job,
        ):
            for _ in range(3):
                job.step(batch)
            kill_a_worker()
            job.step(batch)
        for _ in range(2):
            eager_step(theirs, reference, batch)
        self.assert_same(ours, theirs)
        self.assert_same(optimizer.state_dict()["state"], reference.state_dict()["state"])


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"x": torch.randn(6), "y": index % 3}


class ReadingAheadTest(TestCase):
    def train(self, last=None, **options):
        model, losses = mlp(), []
        with plan_for(model, adamw(model)).launch(**options) as job:
            for batch in job.batches(DataLoader(Noisy(), 8)):
                result = job.step(batch)
                losses.append(result.loss + torch.rand(()).item())
                if result.step == last:
                    break
        return losses

    def test_a_resumed_run_draws_the_numbers_of_an_unbroken_one(self):
        with tempfile.TemporaryDirectory() as folder:
            broken = self.train(2, checkpoint=folder) + self.train(checkpoint=folder, resume=True)
        self.assertEqual(broken, self.train())

    def test_capped_epochs_resume_after_an_exception_anywhere(self):
        def train(stop=None, **options):
            model, losses = mlp(), {}
            optimizer, loader = adamw(model), DataLoader(Noisy(), 8)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            job = plan_for(model, optimizer).launch(stateful={"rate": scheduler}, **options)
            with contextlib.suppress(ZeroDivisionError), job:
                for _ in range(3):
                    for count, batch in enumerate(job.batches(loader), 1):
                        if stop == ("before", job.steps_done):
                            raise ZeroDivisionError
                        result = job.step(batch)
                        losses[result.step] = result.loss
                        if count == 3:
                            break
                    scheduler.step()
                    if stop == ("after", job.steps_done):
                        raise ZeroDivisionError
            return losses

        losses = {}
        with tempfile.TemporaryDirectory() as folder:
            for stop in (("before", 4), ("after", 6), None, None):
                losses |= train(stop, checkpoint=folder, resume=True)
        self.assertEqual(losses, train())

    def test_a_forked_loader_does_not_keep_the_folder(self):
        loader = DataLoader(Noisy(), 20, num_workers=1, persistent_workers=True)
        model = mlp()
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(2):
                with plan_for(model, adamw(model)).launch(checkpoint=folder, resume=True) as job:
                    job.step(next(iter(loader)))
        self.assertEqual(job.steps_done, 2)

    def test_an_iterator_loses_no_batch_and_an_error_waits_for_its_turn(self):
        class Failing:
            def __iter__(self):
                yield rows(8)[0]
                raise ZeroDivisionError

        model, remaining = mlp(), iter(rows(8, 8, 8))
        with plan_for(model, adamw(model)).launch() as job:
            for batch in job.batches(remaining):
                job.step(batch)
                break
            self.assertEqual(len(list(remaining)), 2)
            batches = job.batches(Failing())
            self.assertEqual(job.step(next(batches)).step, 2)
            self.assertRaises(ZeroDivisionError, next, batches)


class LifetimeTest(TestCase):
    def test_a_step_that_is_interrupted_still_reaches_the_model(self):
        ours, theirs, batch = mlp(), mlp(), rows(8)[0]
        optimizer = adamw(ours)
        with self.assertRaises(KeyboardInterrupt), plan_for(ours, optimizer).launch() as job:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            while True:
                job.step(batch)
        reference = adamw(theirs)
        for _ in range(job.steps_done):
            eager_step(theirs, reference, batch)
        self.assert_same(ours, theirs, 1e-3)
        self.assertEqual(optimizer.state[ours[0].bias].get("step", 0), job.steps_done)

    def test_no_worker_outlives_a_killed_interpreter_that_has_forked(self):
        command = [sys.executable, "-c", KILLED_SCRIPT]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent) as script:
            child, *workers = map(int, script.stdout.readline().split())
            self.addCleanup(os.kill, child, signal.SIGKILL)
            script.kill()
        deadline = time.monotonic() + 20
        while any(map(is_running, workers)) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.assertTrue(workers)
        self.assertEqual([*filter(is_running, workers)], [])


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes() != b""
    except OSError:
        return False
