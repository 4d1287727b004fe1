"""The Python package, with workers that a real sshd and a real Slurm start."""

import copy
import json
import unittest

import slurm_jobs
import test_ssh
import torch

import pipeshard


def loss(model, x):
    return (model(x) - x).square().mean()


def check_training(hardware, **options):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
    theirs, batches = copy.deepcopy(ours), [torch.randn(rows, 4) for rows in (8, 5)]
    optimizer, reference = (torch.optim.Adam(model.parameters()) for model in (ours, theirs))
    plan = pipeshard.compile(ours, optimizer, batches[0], loss=loss, stages=2, **hardware)
    with plan.launch(**options) as job:
        for batch in batches:
            job.step(batch)
            reference.zero_grad()
            loss(theirs, batch).backward()
            reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


class SshTest(test_ssh.SshCase):
    def test_a_pipeline_trains_and_is_traced(self):
        self.start_hosts()
        options, trace = self.hosts[0].client_options, self.folder / "trace.json"
        check_training({"cluster": self.cluster}, ssh=True, ssh_option=options, trace=trace)
        self.assertEqual([host.log.read_text().count("Accepted") for host in self.hosts], [1, 1])
        self.assertEqual(self.workers(), [])
        self.assertTrue(json.loads(trace.read_text())["traceEvents"])


class SlurmTest(slurm_jobs.SlurmCase):
    def test_a_pipeline_trains_and_gives_the_nodes_back(self):
        check_training({"mesh": "2x1"}, slurm=True)
        self.assert_nodes_are_back()
        self.assertEqual(self.slurm.jobs("%T %D", slurm_jobs.ALL_STATES), ["COMPLETED 2"])


if __name__ == "__main__":
    unittest.main()
