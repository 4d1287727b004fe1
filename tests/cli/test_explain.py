"""`explain` as text, as JSON and as a page."""

import json
import math
import re
from html.parser import HTMLParser

from support import TINY_GPT, ProgramTest
from tiny_onnx import node, weight, write_model

GPT = "gpt:layers=4,hidden=64,heads=4,seq=32"
PIPELINE = ["--mesh", "2x2", "--stages", 2, "--microbatches", 4, "--shard", "data"]
PAGE_TAGS = (
    "html head meta title style body header section div p h1 h2 h3 span i b small strong ul li "
    "table tr th td svg rect path text"
)
PAGE_ATTRIBUTES = (
    "lang charset name content http-equiv class title viewbox role aria-label x y width height d"
)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def having(self, tag, style):
        found = [attrs for name, attrs in self.elements if name == tag]
        return [attrs for attrs in found if style in attrs.get("class", "").split()]


class ExplainTest(ProgramTest):
    def page(self):
        self.assertEqual(self.call("explain", "plan", "--html", "page").stdout, "Wrote page\n")
        page = Page(self.folder / "page")
        self.assertLessEqual({tag for tag, _ in page.elements}, set(PAGE_TAGS.split()))
        attributes = {key for _, attrs in page.elements for key in attrs}
        self.assertLessEqual(attributes, set(PAGE_ATTRIBUTES.split()))
        self.assertNotRegex("".join(page.texts), r"url\(|@import")
        return page

    def test_it_counts_the_products_that_skip_rows(self):
        model = "llama:layers=2,hidden=32,seq=16"
        flags = ["--batch", 4, "--microbatches", 1]
        padded = self.plan(model + ",mask=1", *flags)["products"]
        self.assertEqual(padded["skipping"], padded["all"])
        phrase = f"{padded['all']} of {padded['all']} products skip"
        self.assertIn(phrase, self.call("explain", "plan").stdout)
        self.assertLess(self.plan(model, *flags)["products"]["skipping"], padded["all"])

    def test_it_speaks_of_axes_tokens_the_peak_and_the_models_layers(self):
        layers, hidden, ffn, seq, vocab, batch = 4, 256, 512, 1024, 1000, 8
        model = (
            f"llama:layers={layers},hidden={hidden},kv_heads=2,ffn={ffn},seq={seq},vocab={vocab}"
        )
        hardware = ["--mesh", "2x8", "--device", "h100-80gb", "--precision", "bf16"]
        layout = ["--batch", batch, "--stages", 2, "--shard", "zero1=2,context=2,tensor=2"]
        facts = self.plan(model, *hardware, *layout)
        matrices = layers * hidden * (3 * hidden + 3 * ffn) + hidden * vocab
        flops = batch * seq * 6 * (matrices + layers * hidden * seq)
        seconds = facts["predicted_step_seconds"]
        self.assertEqual(facts["model_flops"], flops)
        self.assertAlmostEqual(facts["share_of_peak"], flops / seconds / (16 * 989e12))
        self.assertAlmostEqual(facts["tokens_per_second"] * seconds, batch * seq)
        self.assertAlmostEqual(sum(facts["time_seconds"].values()), seconds)
        last = facts["stages"][-1]
        self.assertEqual(last["axes"], {"data": 2, "context": 2, "tensor": 2})
        self.assertEqual(last["first_layer"] + last["layers"], layers)
        text = self.call("explain", "plan").stdout
        for phrase in (
            "2 stages, each data 2 x context 2 x tensor 2",
            "3200 Gbit/s",
            "key heads (2)",
            "model.layers.0.self_attn",
        ):
            self.assertIn(phrase, text)

    def test_the_path_of_each_heavy_kernel_on_gpus(self):
        def paths(hidden, *flags):
            model = f"gpt:layers=2,hidden={hidden},heads=2,seq=128,vocab=256"
            return self.plan(model, "--microbatches", 1, *flags)["gpu_kernels"]

        bf16 = ["--device", "cuda", "--precision", "bf16"]
        self.assertEqual(paths(32), {})
        self.assertEqual(
            paths(32, *bf16),
            {
                "attention: cuDNN, fused": 4,
                "products: cuBLASLt in bf16": 27,
                "GELU: in its product's epilogue": 2,
            },
        )
        self.assertEqual(paths(32, *bf16, "--deterministic")["attention: our own, fused"], 2)
        self.assertEqual(
            paths(12, "--device", "cuda", "--precision", "fp8").keys(),
            {
                "attention: not fused",
                "products: cuBLASLt in fp8 (widened before sm_89)",
                "products: cuBLASLt, on widened copies of fp8",
            },
        )

    def test_the_figures_agree_with_the_model_and_each_other(self):
        facts = self.plan(GPT, *PIPELINE, "--schedule", "1f1b")
        for number, mesh in enumerate(facts["meshes"]):
            held = [entry for entry in facts["weights"] if number in entry["meshes"]]
            self.assertEqual(mesh["weight_bytes"], sum(4 * math.prod(w["shape"]) for w in held))
            self.assertAlmostEqual(sum(mesh["memory_bytes"].values()) / mesh["peak_bytes"], 1, 1)
            seconds = mesh["compute_seconds"] + mesh["collective_seconds"] + mesh["idle_seconds"]
            self.assertAlmostEqual(seconds, facts["predicted_step_seconds"])
        first, second = facts["stages"]
        self.assertEqual(first["first_layer"] + first["layers"], second["first_layer"])
        self.assertLess(first["predicted_forward_seconds"], first["predicted_backward_seconds"])
        self.assertEqual(" ".join(second["passes"]), "F0 B0 F1 B1 F2 B2 F3 B3")

    def test_traffic_is_that_of_the_activations_and_the_gradients(self):
        facts = self.plan(GPT, *PIPELINE, "--schedule", "1f1b")
        traffic = facts["traffic_bytes"]
        there_and_back = 2 * 8 * 32 * 64 * 4
        want = {"inside_hosts": 0, "between_hosts": there_and_back}
        self.assertEqual(traffic["between_stages"], want)
        both_devices = 2 * sum(mesh["weight_bytes"] for mesh in facts["meshes"])
        self.assertAlmostEqual(traffic["gradients"]["inside_hosts"] / both_devices, 1, 1)

    def test_stages_that_share_a_mesh_report_that_mesh(self):
        facts = self.plan(GPT, "--mesh", "1x2", "--stages", 4, "--schedule", "zb-v")
        self.assertEqual([stage["devices"] for stage in facts["stages"]], [[0], [1], [1], [0]])
        self.assertEqual([mesh["stages"] for mesh in facts["meshes"]], [[0, 3], [1, 2]])
        self.assertEqual(facts["stages"][3]["peak_bytes"], facts["meshes"][0]["peak_bytes"])
        self.assertIn("F0@3", self.call("explain", "plan").stdout)

    def test_idle_devices_notes_and_runners_up_are_shown(self):
        facts = self.plan(TINY_GPT, "--mesh", "3x1", "--network-gbps", 0.01)
        self.assertEqual(len(facts["idle_devices"]), 2)
        self.assertTrue(facts["notes"] and facts["runners_up"])
        text = self.call("explain", "plan").stdout
        self.assertRegex(text, r"predicted step: .* \(simulated")
        self.assertIn("Idle: devices", text)
        for other in facts["runners_up"]:
            source = "simulated" if other["simulated"] else "estimated"
            self.assertRegex(
                text,
                rf"{source} +{re.escape(other['reason'])} +{re.escape(other['description'])}\n",
            )
        page = self.page()
        self.assertEqual(len(page.having("b", "idle")), 2)
        for note in facts["notes"]:
            self.assertIn(note, text)
            self.assertIn(note, page.texts)

    def test_the_page_draws_every_pass_in_its_order(self):
        facts = self.plan(GPT, *PIPELINE, "--schedule", "zb-h1")
        page = self.page()
        blocks = [
            (float(attrs["y"]), float(attrs["x"]), style[0].upper())
            for style in ("forward", "backward", "weight")
            for attrs in page.having("rect", style)
        ]
        want = [name[0] for stage in facts["stages"] for name in stage["passes"]]
        self.assertEqual([letter for _, _, letter in sorted(blocks)], want)
        self.assertGreaterEqual(len(page.having("rect", "send")), 8)
        self.assertEqual([len(page.having("b", mesh)) for mesh in ("mesh0", "mesh1")], [2, 2])
        self.assertEqual(len(page.having("path", "activations")), 2)

    def test_names_stay_text(self):
        markup = "</script></style><img src=x onerror='a()'>\"&lt;"
        controls = "größe\x1b[2J\r\n\x00\x9b\u202e"
        nodes = [
            node(markup, "MatMul", ["x", markup + "w"], "a"),
            node(controls, "MatMul", ["a", controls + "w"], "y"),
        ]
        weights = [weight(name + "w", [2, 2], [1, 0, 0, 1]) for name in (markup, controls)]
        model = write_model(self.folder / "<i>\x1b.onnx", nodes, weights, [8, 2])
        facts = self.plan(model, "--loss", "mse", "--mesh", "1x4", "--stages", 2)
        names = [entry["name"] for entry in facts["weights"]]
        self.assertCountEqual(names, [markup + "w", controls + "w"])

        page = self.page()
        outputs = [self.call("explain", "plan", *flags, text=False) for flags in ([], ["--json"])]
        text, as_json = (done.stdout.decode() for done in outputs)
        for shown in (text, as_json, (self.folder / "page").read_bytes().decode()):
            self.assertTrue(shown.replace("\n", "").isprintable())
        for name in (markup + "w", r"größe\x1b[2J\x0d\x0a\x00\xc2\x9b\xe2\x80\xaew"):
            self.assertIn(name, text)
            self.assertIn(name, page.texts)

    def test_a_huge_plan_stays_short(self):
        model = "gpt:layers=128,hidden=16,heads=2,seq=8"
        layout = ["--stages", 128, "--microbatches", 1024, "--schedule", "1f1b", "--shard", "data"]
        self.call("compile", model, "--mesh", "128x8", "--batch", 8192, *layout, "-o", "plan")
        self.assertLess(self.call("explain", "plan").stdout.count("\n"), 200)
        page = self.page()
        self.assertLess((self.folder / "page").stat().st_size, 2 << 20)
        self.assertEqual(sum(tag == "b" for tag, _ in page.elements), 1024)
        self.assertTrue(page.having("path", "forward") and page.having("text", "number"))

    def test_where_the_page_goes(self):
        facts = self.plan(TINY_GPT, "--mesh", "1x1")
        both = self.call("explain", "plan", "--html", "page", "--json")
        self.assertEqual(json.loads(both.stdout), facts)
        self.assertIn("<!DOCTYPE html>", (self.folder / "page").read_text())
        self.assert_refused(["explain", "plan", "--html", "./plan"], "would overwrite the plan")
        self.assert_refused(["explain", "plan", "--html", "missing/page"], "cannot write")
