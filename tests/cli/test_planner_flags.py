"""The flags that describe hardware and fix a layout reach the plan, or are refused."""

import json

from support import MLP_DATA, MLP_FLAGS, MLP_MODEL, TINY_GPT, TWO_WORKERS, ProgramTest

GPT = "gpt:layers=4,hidden=64,heads=4,seq=32"
HUGE_GPT = "gpt:layers=48,hidden=16384,heads=64,seq=8,vocab=256"


class LayoutTest(ProgramTest):
    def test_every_schedule(self):
        stages_of = {"gpipe": 2, "1f1b": 2, "interleaved": 4, "zb-h1": 2, "zb-v": 4}
        for schedule, stages in stages_of.items():
            with self.subTest(schedule):
                layout = ["--stages", stages, "--microbatches", 4, "--schedule", schedule]
                facts = self.plan(GPT, "--mesh", "1x2", *layout)
                self.assertEqual((facts["schedule"], len(facts["meshes"])), (schedule, 2))
                kinds = "FBW" if schedule.startswith("zb") else "FB"
                want = [f"{kind}{microbatch}" for kind in kinds for microbatch in range(4)]
                self.assertCountEqual(facts["stages"][-1]["passes"], want)

    def test_shardings_cut_what_they_name(self):
        def mesh_with(sharding):
            return self.plan(GPT, "--mesh", "1x4", "--stages", 1, "--shard", sharding)["meshes"][0]

        whole = mesh_with("data")
        self.assertAlmostEqual(whole["optimizer_bytes"], 2 * whole["weight_bytes"], delta=64)
        for sharding in ("zero1", "zero3", "tensor"):
            with self.subTest(sharding):
                mesh = mesh_with(sharding)
                for key in ("weight_bytes", "optimizer_bytes"):
                    self.assertLess(mesh[key], whole[key] / 3)
                has_whole_copies = mesh["memory_bytes"]["gradients"] > whole["weight_bytes"]
                self.assertEqual(has_whole_copies, sharding == "zero1")

    def test_meshes_and_a_sharding_for_each_axis(self):
        facts = self.plan(GPT, "--mesh", "2x4", "--meshes", "2x1, 2X1,4x1", "--shard", "data")
        self.assertEqual([mesh["shape"] for mesh in facts["meshes"]], [[2, 1], [2, 1], [4, 1]])
        facts = self.plan(GPT, "--mesh", "1x4", "--meshes", "2x2", "--shard", "zero1,tensor")
        stage = facts["stages"][0]
        self.assertEqual(stage["state_sharding"], "zero1")
        self.assertIn("batch", {ops["rows"] for ops in stage["shardings"]})
        self.assertNotIn("batch", {ops["columns"] for ops in stage["shardings"]})

    def test_axes_with_sizes_make_the_meshes(self):
        facts = self.plan(GPT, "--mesh", "2x6", "--shard", "context=3, zero3=2")
        self.assertEqual([mesh["shape"] for mesh in facts["meshes"]], [[3, 2], [3, 2]])
        self.assertEqual(facts["stages"][0]["state_sharding"], "zero3")
        for model, axes, reason in (
            (GPT, "data=2,tensor", "lacks the size of an axis"),
            (GPT, "data=3", "do not add up to the 4"),
            (GPT, "data=4,tensor=2", "more than the mesh's 4 devices"),
            (GPT, "data=2,zero1=2", "shard the state alike"),
            (MLP_MODEL, "context", "no attention"),
        ):
            with self.subTest(axes):
                flags = ["--batch", 8, "--mesh", "1x4", "--shard", axes, "-o", "plan"]
                self.assert_refused(["compile", model, *flags], reason)

    def test_recomputation_and_precision_cut_activations(self):
        layout = [GPT, "--mesh", "1x1", "--microbatches", 1, "--recompute"]
        whole = self.plan(*layout, "none")["stages"][0]
        recomputed = self.plan(*layout, "all")["stages"][0]
        self.assertEqual(whole["recomputed_layers"], 0)
        self.assertEqual(recomputed["recomputed_layers"], recomputed["layers"])
        self.assertLess(recomputed["activation_bytes"], whole["activation_bytes"] / 2)
        halved = self.plan(*layout, "none", "--precision", "bf16")
        self.assertEqual(halved["precision"], "bf16")
        self.assertLess(halved["stages"][0]["activation_bytes"], whole["activation_bytes"] * 0.7)

    def test_auto_is_the_same_as_no_flag(self):
        flags = ["--stages", "--microbatches", "--schedule", "--shard", "--recompute", "--meshes"]
        automatic = [word for flag in flags for word in (flag, "auto")]
        self.assertEqual(
            self.plan(GPT, "--mesh", "2x2", *automatic), self.plan(GPT, "--mesh", "2x2")
        )


class HardwareTest(ProgramTest):
    def write_cluster(self, text):
        (self.folder / "cluster.txt").write_text(text)
        return ["--cluster", "cluster.txt"]

    def test_the_device_and_the_network_set_the_time(self):
        def seconds(device, gbps):
            hardware = ["--mesh", "2x1", "--device", device, "--network-gbps", gbps]
            facts = self.plan("gpt:hidden=1024", *hardware, "--stages", 1, "--shard", "data")
            return facts["predicted_step_seconds"]

        self.assertLess(seconds("h100-80gb", 100), seconds("v100-16gb", 100))
        gradient_bits = 4 * 12 * 1024**2 * 32
        self.assertAlmostEqual(seconds("h100-80gb", 1), gradient_bits / 1e9, delta=0.2)

    def test_only_stated_memory_limits_compile(self):
        def limits(*hardware):
            facts = self.plan(GPT, *hardware, "--stages", 2, "--schedule", "1f1b")
            return [mesh["limit_bytes"] for mesh in facts["meshes"]]

        self.assertEqual(limits("--mesh", "2x1"), [None, None])
        self.assertEqual(limits("--mesh", "2x1", "--device-memory", "64MiB"), [64 << 20] * 2)
        cluster = self.write_cluster("hosts { devices: 1 memory_gib: 2 } hosts { devices: 1 }")
        self.assertEqual(limits(*cluster), [2 << 30, None])
        self.assertEqual(limits(*cluster, "--device-memory", "1GiB"), [1 << 30] * 2)
        self.assert_refused(["compile", GPT, "--device-memory", "64KiB", "-o", "x"], "64.0 KiB")

    def test_train_says_where_its_own_limit_comes_from(self):
        train = ["train", HUGE_GPT, "--data", self.book, "--mesh", "1x2"]
        self.assert_refused(train, "share of this machine's memory")

    def test_the_hosts_of_a_cluster_file_run_as_local_workers(self):
        cluster = self.write_cluster("hosts { devices: 2 } hosts { devices: 1 }")
        train = ["train", MLP_MODEL, "--data", MLP_DATA, *MLP_FLAGS, "--steps", 2]
        got = self.losses(*train, *cluster, "--stages", 2)
        for loss, want in zip(got, self.losses(*train, "--mesh", "1x1"), strict=True):
            self.assertAlmostEqual(loss, want, places=5)

    def test_conflicts_name_their_cause(self):
        cluster = self.write_cluster("hosts { devices: 2 }")
        compile_gpt = ["compile", TINY_GPT, "-o", "plan"]
        self.assert_refused([*compile_gpt, *cluster, "--mesh", "1x2"], "--cluster and --mesh")
        self.assert_refused([*compile_gpt, *cluster, "--device", "cpu"], "--cluster and --device")
        self.assert_refused([*compile_gpt, "--device", "v100-16gb"], "needs --mesh")
        self.assert_refused(["profile", *cluster, "--mesh", "1x2", "-o", "out"], "--mesh")
        self.assert_refused(["compile", TINY_GPT, *cluster, "-o", "cluster.txt"], "overwrite")
        train = ["train", TINY_GPT, "--data", self.book, *cluster]
        self.assert_refused([*train, "--trace", "cluster.txt"], "overwrite the cluster file")
        self.write_cluster("hosts { device: 2 }")
        self.assert_refused(train, "cluster.txt: line 1")


class TraceTest(ProgramTest):
    def test_train_and_run_write_a_trace(self):
        self.call("compile", TINY_GPT, *TWO_WORKERS, "-o", "plan")
        for name, words in {"a": ["train", TINY_GPT, *TWO_WORKERS], "b": ["run", "plan"]}.items():
            done = self.call(*words, "--data", self.book, "--steps", 2, "--trace", name)
            self.assertIn(f"Wrote the trace to {name}", done.stdout)
            events = json.loads((self.folder / name).read_text())["traceEvents"]
            self.assertTrue(any("forward" in event["name"] for event in events))

    def test_a_place_that_cannot_take_it_is_refused_first(self):
        train = ["train", TINY_GPT, "--data", self.book]
        self.assert_refused([*train, "--trace", "missing/trace.json"], "cannot write")
        self.assert_refused([*train, "--trace", "out", "--save", "out"], "would overwrite")
