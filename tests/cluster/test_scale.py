"""Many workers on one machine."""

from cluster_support import ClusterTest


class ScaleTest(ClusterTest):
    def test_64_workers_train_as_one_device_does(self):
        words = ["train", "gpt:layers=4,hidden=16,heads=2,seq=8", "--data", self.book]
        words += ["--batch", 64, "--steps", 3, "--optimizer", "sgd", "--lr", 0.5]
        layout = ["--mesh", "64x1", "--stages", 4, "--shard", "zero1", "--microbatches", 2]
        expected = self.losses(*words, "--mesh", "1x1")
        self.assert_same_losses(self.losses(*words, *layout), expected)
