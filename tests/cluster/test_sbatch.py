"""Jobs inside an allocation of a real Slurm."""

import subprocess
from pathlib import Path

from slurm_jobs import ALL_STATES, SlurmCase
from started_jobs import FOREVER, PATIENCE
from support import PROGRAM, command_line, wait_until

SCRIPT = Path(__file__).resolve().parents[2] / "examples/cluster/train.sbatch"


class BatchTest(SlurmCase):
    def submit(self, *words, options=()):
        self.log.write_text("")
        export = f"--export=ALL,PIPESHARD={PROGRAM},{self.mark}"
        sbatch = ["sbatch", "--parsable", f"--output={self.log}", export, *options, SCRIPT]
        words = [*self.model, "--stages", 2, "--metrics", self.metrics, *words]
        return self.slurm.run(*sbatch, *map(str, words), cwd=self.folder)

    def assert_saves_on(self, *scancel):
        job = self.submit(*FOREVER)
        wait_until(lambda: self.steps_taken() > 2 or not self.slurm.jobs(), PATIENCE)
        self.assertEqual(self.slurm.jobs(states=ALL_STATES), [job], self.log.read_text())
        self.assertNotEqual(self.worker_on("n1"), self.worker_on("n2"))
        self.slurm.run("scancel", *scancel, job)
        self.assert_nodes_are_back()
        self.assert_last_step_is_saved()

    def test_the_script_saves_on_its_signal_and_goes_on_when_submitted_again(self):
        self.assert_saves_on("--batch", "--signal=USR1")
        last = self.steps_taken() + 3
        job = self.submit("--steps", last, options=["--cpus-per-task=2"])
        self.assert_nodes_are_back()
        self.assertIn(f"{job} COMPLETED", self.slurm.jobs("%i %T", ALL_STATES))
        self.assertEqual(self.steps_taken(), last)
        self.assert_trained_as_one_device()

    def test_sigusr1_to_all_processes_at_once(self):
        self.assert_saves_on("--full", "--signal=USR1")

    def test_sigterm_to_all_processes_at_once(self):
        self.assert_saves_on("--full", "--signal=TERM")

    def test_sigterm_to_the_workers_alone(self):
        self.assert_saves_on("--signal=TERM")

    def test_a_cancelled_job(self):
        self.assert_saves_on()


class InteractiveTest(SlurmCase):
    def inside(self, options, *words):
        command = ["salloc", *options, *command_line(["train", *self.model, *words])]
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE
        )

    def test_an_allocation_of_any_shape_serves(self):
        options = ["--nodes=2", "--ntasks=8", "--gpus=4"]
        done = self.inside(options, *self.two_nodes, "--steps", 2, "--metrics", self.metrics)
        self.assertIn("the workers run on n1 ", done.stderr)
        self.assertEqual((done.returncode, self.steps_taken()), (0, 2), done.stderr)
        self.assertEqual(self.slurm.jobs(states=ALL_STATES), ["1"])

    def test_too_few_nodes_are_refused(self):
        done = self.inside(["--nodes=1"], *self.two_nodes)
        self.assertEqual(done.returncode, 2)
        self.assertIn("the plan has 2 hosts, and Slurm's job 1 has 1 node", done.stderr)

    def test_a_request_is_refused_and_not_ignored(self):
        done = self.inside(["--nodes=2"], *self.two_nodes, "--partition", "other")
        self.assertEqual(done.returncode, 2)
        self.assertIn("inside Slurm's job 1", done.stderr)
