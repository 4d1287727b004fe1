"""Mixtures of experts from transformers, and the ops of one that is written by hand."""

import tempfile
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
import transformers as hf
from support import DATA, TestCase, adamw, eager_step
from torch import nn

import pipeshard

CONFIG = dict(vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2)
CONFIG |= dict(num_attention_heads=2, num_key_value_heads=1, num_local_experts=4, use_cache=False)
EXPERT = dict(mesh="1x2", stages=1, shard="expert")


def own_loss(model, batch):
    return model(**batch).loss


class ExpertsTest(TestCase):
    def setUp(self):
        torch.manual_seed(0)
        hf.logging.disable_progress_bar()
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.base = self.root / "base"
        hf.MixtralForCausalLM(hf.MixtralConfig(**CONFIG)).save_pretrained(self.base)
        tokens = torch.randint(1, 32, (4, 6))
        self.batch = {"input_ids": tokens, "labels": tokens}

    def test_a_folder_streams_in_resumes_under_another_split_and_streams_out(self):
        for layout in (EXPERT, dict(mesh="1x3", stages=1, shard="tensor")):
            with torch.device("meta"):
                model = hf.AutoModelForCausalLM.from_config(
                    hf.AutoConfig.from_pretrained(self.base)
                )
            plan = pipeshard.compile(model, adamw(model), self.batch, **layout)
            places = dict(weights=self.base, save=self.root / "out", checkpoint=self.root / "run")
            with plan.launch(**places, resume=True) as job:
                job.step(self.batch)
        wanted = hf.AutoModelForCausalLM.from_pretrained(self.base).train()
        optimizer = adamw(wanted)
        for _ in range(2):
            eager_step(wanted, optimizer, self.batch, loss=own_loss)
        self.assert_same(hf.AutoModelForCausalLM.from_pretrained(self.root / "out"), wanted, 2e-4)

    def test_adapters_of_the_experts(self):
        def make():
            torch.manual_seed(0)
            adapters = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
            return peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(self.base), adapters)

        self.assert_trains_alike(own_loss, [self.batch] * 2, EXPERT, make)

    def test_eager_experts_in_narrow_floats(self):
        for precision in ("bf16", "fp8"):
            model = hf.AutoModelForCausalLM.from_pretrained(
                self.base, experts_implementation="eager"
            )
            wanted = own_loss(model, self.batch).item()
            plan = pipeshard.compile(model, adamw(model), self.batch, precision=precision, **EXPERT)
            with plan.launch() as job:
                self.assert_same(job.step(self.batch).loss, wanted, 1e-2)

    def test_a_step_reports_the_load_of_all_its_batches(self):
        model = hf.AutoModelForCausalLM.from_pretrained(self.base)
        scores = model(**self.batch, output_router_logits=True).router_logits
        wanted = {
            f"model.layers.{layer}.mlp.experts": (
                2 * own.topk(2).indices.flatten().bincount(minlength=4)
            ).tolist()
            for layer, own in enumerate(scores)
        }
        plan = pipeshard.compile(model, adamw(model), self.batch, expert_load=True, **EXPERT)
        with plan.launch() as job:
            result = job.step(self.batch, self.batch)
        self.assertEqual((result.expert_load, result.metrics), (wanted, {}))

    def test_a_mixture_that_sorts_its_own_tokens(self):
        def make():
            torch.manual_seed(0)
            shapes = {"router": (6, 3), "wide": (6, 8), "experts": (3, 8, 4)}
            return nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})

        def loss(model, batch):
            shares, experts = (batch["x"] @ model["router"]).softmax(-1).topk(2)
            order = experts.flatten().argsort(stable=True)
            ends = torch.bincount(experts.flatten(), minlength=3).cumsum(0).int()
            rows = (batch["x"] @ model["wide"])[order // 2].bfloat16()
            rows = F.grouped_mm(rows, F.pad(model["experts"], (0, 4)).bfloat16(), offs=ends).float()
            mixed = rows.new_zeros(len(shares), 8).index_add(
                0, order // 2, rows * shares.flatten()[order, None]
            )
            return F.cross_entropy(mixed, batch["y"])

        ours, theirs = make(), make()
        batch = {"x": torch.randn(40, 6), "y": torch.randint(4, (40,))}
        with pipeshard.compile(ours, adamw(ours), batch, loss=loss, **DATA).launch() as job:
            result = job.step(batch)
        wanted = loss(theirs, batch)
        wanted.backward()
        norm = nn.utils.get_total_norm([weight.grad for weight in theirs.parameters()])
        self.assert_same([result.loss, result.grad_norm], [wanted.item(), norm.item()], 1e-2)
