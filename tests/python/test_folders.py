"""Models on the meta device, streamed from a Hugging Face folder and saved to one."""

import tempfile
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers as hf
from support import PIPELINE, TestCase, eager_step, sgd

import pipeshard

CONFIG = dict(
    vocab_size=32,
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=1,
    num_attention_heads=2,
    tie_word_embeddings=True,
    pad_token_id=0,
)


def own_loss(model, batch):
    return model(**batch).loss


class FoldersTest(TestCase):
    def setUp(self):
        torch.manual_seed(0)
        hf.logging.disable_progress_bar()
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.base, self.out = self.root / "base", self.root / "out"
        hf.LlamaForCausalLM(hf.LlamaConfig(**CONFIG)).bfloat16().save_pretrained(
            self.base, max_shard_size=2000
        )
        tokens = torch.randint(1, 32, (4, 6))
        self.batch = {"input_ids": tokens, "labels": tokens}

    def on_meta(self, kind):
        with torch.device("meta"):
            return kind.from_config(hf.AutoConfig.from_pretrained(self.base))

    def loaded(self, kind, folder):
        return kind.from_pretrained(folder, dtype=torch.float32)

    def test_a_new_head_is_initialized_and_saved_in_shards(self):
        kind, batch = (
            hf.AutoModelForSequenceClassification,
            self.batch | {"labels": torch.tensor([0, 1, 1, 0])},
        )
        model = self.on_meta(kind)
        plan = pipeshard.compile(model, sgd(model), batch, **PIPELINE)
        with (
            self.assertLogs("pipeshard") as logs,
            mock.patch("pipeshard.folders.SHARD_BYTES", 4000),
        ):
            self.assertRaisesRegex(ValueError, "save=", plan.launch, weights=self.base)
            with plan.launch(weights=self.base, save=self.out) as job:
                job.save_pretrained(self.root / "start")
                loss = job.step(batch).loss
        self.assertIn("score.weight", logs.output[0])
        self.assertRaisesRegex(RuntimeError, str(self.out), model.state_dict)
        theirs = self.loaded(kind, self.root / "start")
        self.assert_same(theirs.model, self.loaded(hf.AutoModel, self.base), 0)
        self.assertAlmostEqual(theirs.score.weight.std().item(), 0.02, delta=0.01)
        self.assert_same(loss, eager_step(theirs, sgd(theirs), batch, loss=own_loss))
        self.assertGreater(len(list(self.out.glob("*.safetensors"))), 1)
        self.assert_same(kind.from_pretrained(self.out), theirs)

    def test_an_adapter_is_initialized_and_saved(self):
        kind = hf.AutoModelForCausalLM
        model = peft.get_peft_model(self.on_meta(kind), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        plan = pipeshard.compile(model, sgd(model), self.batch, **PIPELINE)
        with self.assertLogs("pipeshard"), plan.launch(weights=self.base, save=self.out) as job:
            first = job.step(self.batch).loss
            logits = job.forward(self.batch).logits
        base = self.loaded(kind, self.base)
        before = base(**self.batch)
        self.assert_same(first, before.loss.item())
        self.assertFalse(torch.allclose(logits, before.logits, atol=1e-7))
        self.assert_same(
            logits, peft.PeftModel.from_pretrained(base, self.out)(**self.batch).logits, 1e-6
        )

    def test_a_folder_is_read_under_its_fusions(self):
        from pipeshard.folders import FolderReader
        from pipeshard.state import ModelState

        model = hf.MixtralForCausalLM(hf.MixtralConfig(**CONFIG, num_key_value_heads=2))
        model.save_pretrained(self.out)
        loads = FolderReader(self.out, ModelState(model, [])).loads
        self.assert_same(
            {slot.name: load() for slot, load in loads.items()}, dict(model.named_parameters()), 0
        )
