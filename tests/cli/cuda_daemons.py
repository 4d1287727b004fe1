"""Jobs on daemons with GPUs, on the stand-in that $PIPESHARD_CUDA_MODULE names."""

import json

from cuda_jobs import GpuTest, showing


class GpuDaemonTest(GpuTest):
    def daemons(self, *visible_gpus, devices):
        addresses = []
        for gpus in visible_gpus:
            daemon = self.start("worker", "--listen", "127.0.0.1:0", env=showing(gpus))
            addresses.append(daemon.stdout.readline().split()[-1])
        return self.cluster(f'hosts {{ address: {addresses} devices: {devices} kind: "cuda" }}')

    def test_each_daemon_offers_its_visible_gpus_job_after_job(self):
        cluster = self.daemons("0,1", "2,3", devices=2)
        hosts = json.loads(self.call("status", *cluster, "--json").stdout)["hosts"]
        self.assertEqual([len(host["gpus"]) for host in hosts], [2, 2])
        self.assertEqual(len({gpu["uuid"] for host in hosts for gpu in host["gpus"]}), 4)
        expected = self.train("--mesh", "1x1")
        for shard in ("data", "tensor"):
            self.assert_close(self.train(*cluster, "--stages", 2, "--shard", shard), expected)

    def test_a_daemon_with_too_few_gpus_is_named(self):
        cluster = self.daemons("0,1", "2", devices=2)
        self.assert_refused(self.training(*cluster), "host 1", "needs 2 GPUs", "it has 1")
