"""pipeshard.hf.Trainer beside transformers.Trainer."""

import functools
import os
import tempfile
from pathlib import Path
from unittest import mock

import datasets
import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers
import trl
from support import DATA, ONE, PIPELINE, TestCase, kill_a_worker
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipeshard.hf

WORDS = 40
ARGUMENTS = dict(per_device_train_batch_size=4, per_device_eval_batch_size=4, logging_steps=1)
ARGUMENTS |= dict(learning_rate=3e-3, weight_decay=0.1, warmup_steps=1, max_grad_norm=0.5)
ARGUMENTS |= dict(num_train_epochs=2, save_strategy="no", disable_tqdm=True, use_cpu=True)


def llama(kind=transformers.LlamaForCausalLM, **options):
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    return kind(transformers.LlamaConfig(vocab_size=WORDS, pad_token_id=0, **sizes, **options))


def tokenizer():
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w2")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", eos_token="w1"
    )


def texts(count, seed=1):
    chance = torch.Generator().manual_seed(seed)
    tokens = [torch.randint(2, WORDS, (4 + n % 9,), generator=chance) for n in range(count)]
    return [
        {"input_ids": row.tolist(), "labels": [-100, -100, *row[2:].tolist()]} for row in tokens
    ]


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1].argmax(-1), prediction.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != -100].mean()}


def figures_of(trainer):
    timed = ("runtime", "per_second", "time")
    history = trainer.state.log_history
    return [{k: float(v) for k, v in line.items() if not k.endswith(timed)} for line in history]


class Killer(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step in (2, 3):
            kill_a_worker()


class TrainerTest(TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.object(transformers.PrinterCallback, "on_log"))
        transformers.PrinterCallback.on_log.return_value = None

    def trainer(self, parallel=None, kinds=None, model=None, given=None, **arguments):
        theirs, ours = kinds or (transformers.Trainer, pipeshard.hf.Trainer)
        kind = functools.partial(ours, parallel=parallel) if parallel else theirs
        output = self.folder / ("ours" if parallel else "theirs")
        return kind(
            model=model or llama(),
            args=transformers.TrainingArguments(output, **ARGUMENTS | arguments),
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer()),
            train_dataset=texts(19),
            eval_dataset=texts(6, seed=2),
            **given or {},
        )

    def assert_alike(self, ours, theirs):
        self.assert_same(figures_of(ours), figures_of(theirs), 1e-4)
        self.assert_same(ours.model, theirs.model, 5e-4)

    def test_a_whole_run(self):
        options = dict(
            gradient_accumulation_steps=2, lr_scheduler_type="cosine", report_to="tensorboard"
        )
        options |= dict(
            eval_strategy="steps", eval_steps=2, eval_on_start=True, save_strategy="steps"
        )
        options |= dict(
            save_steps=2, load_best_model_at_end=True, num_train_epochs=9, learning_rate=0.03
        )
        runs = []
        for parallel in (PIPELINE, None):
            given = dict(
                compute_metrics=accuracy, callbacks=[transformers.EarlyStoppingCallback(2)]
            )
            runs.append(self.trainer(parallel, given=given, **options))
            runs[-1].train()
            runs[-1].evaluate()
        ours, theirs = runs
        self.assert_alike(ours, theirs)
        self.assertLess(ours.state.best_global_step, ours.state.global_step)
        self.assertLess(ours.state.global_step, ours.state.max_steps)
        ours.save_model(self.folder / "saved")
        self.assert_same(type(ours.model).from_pretrained(self.folder / "saved"), ours.model)
        events = EventAccumulator(str(next((self.folder / "ours/runs").iterdir()))).Reload()
        losses = [line["loss"] for line in figures_of(theirs) if "loss" in line]
        self.assert_same([event.value for event in events.Scalars("train/loss")], losses, 1e-4)

    def test_resuming_on_another_mesh_with_dropout_and_16_bit_weights(self):
        def run(parallel, resume=None):
            model = llama(attention_dropout=0.3).bfloat16()
            trainer = self.trainer(
                parallel, model=model, save_strategy="steps", save_steps=3, max_steps=5
            )
            trainer.data_collator.pad_to_multiple_of = 16  # Dropout draws by the padded shape.
            trainer.train(resume)
            return [line["loss"] for line in figures_of(trainer) if "loss" in line], trainer.model

        losses, model = run(ONE)
        resumed_losses, resumed = run(PIPELINE, str(self.folder / "ours/checkpoint-3"))
        self.assert_same(resumed_losses, losses)
        self.assert_same(resumed, model, 1e-4)

    def test_an_own_loss_with_replicas_and_lost_workers(self):
        class Annealed(transformers.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                labels = inputs.pop("labels")[:, 1:]
                logits = model(**inputs).logits[:, :-1] / (1 + self.state.global_step // 3)
                return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

        class Ours(pipeshard.hf.Trainer):
            compute_loss = Annealed.compute_loss

        options = dict(kinds=(Annealed, Ours), max_steps=4, save_strategy="steps", save_steps=3)
        parallel = dict(DATA, replicas=2, max_restarts=2)
        ours = self.trainer(parallel, given=dict(callbacks=[Killer()]), **options)
        with self.assertLogs("pipeshard") as logs:
            ours.train()
        self.assertIn("restart 2 of 2", logs.output[-1])
        theirs = self.trainer(per_device_train_batch_size=8, **options)
        theirs.train()
        self.assert_alike(ours, theirs)
        self.assertEqual(*(sorted(os.listdir(self.folder / each)) for each in ("ours", "theirs")))

    def test_sft_with_an_adapter(self):
        class Tuner(pipeshard.hf.TrainerMixin, trl.SFTTrainer):
            pass

        runs = []
        for kind in (functools.partial(Tuner, parallel=PIPELINE), trl.SFTTrainer):
            options = dict(bf16=False, gradient_accumulation_steps=2, eval_strategy="epoch")
            trainer = kind(
                model=llama(),
                args=trl.SFTConfig(self.folder, **ARGUMENTS | options),
                train_dataset=datasets.Dataset.from_list(texts(19)),
                eval_dataset=datasets.Dataset.from_list(texts(6, seed=2)),
                processing_class=tokenizer(),
                peft_config=peft.LoraConfig(
                    r=2, target_modules="all-linear", task_type="CAUSAL_LM"
                ),
            )
            trainer.train()
            trainer.save_model(self.folder / str(len(runs)))
            runs.append(trainer)
        self.assert_alike(*runs)
        adapters = (peft.load_peft_weights(self.folder / name) for name in "01")
        self.assert_same(*adapters, 5e-4)

    def test_bf16(self):
        ours, theirs = self.trainer(ONE, bf16=True, max_steps=2), self.trainer(max_steps=2)
        error = abs(ours.train().training_loss - theirs.train().training_loss)
        self.assertTrue(1e-6 < error < 0.02, error)

    def test_refusals(self):
        for name, value in dict(fp16=True, optim="adafactor", auto_find_batch_size=True).items():
            with self.assertRaisesRegex(pipeshard.UnsupportedError, f"the argument {name}"):
                self.trainer(ONE, **{name: value})
        with self.assertRaisesRegex(ValueError, "'stage', which neither"):
            self.trainer(dict(stage=2))
        with mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="run"):
            self.assertRaisesRegex(ValueError, "torchrun", self.trainer, ONE)

    def test_steps_that_need_the_gradients_are_refused(self):
        class Eager(pipeshard.hf.Trainer):
            def training_step(self, model, inputs, num_items_in_batch=None):
                (loss := model(**inputs).loss).backward()
                return loss.detach()

        class Watcher(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *_, **__):
                pass

        with self.assertRaisesRegex(pipeshard.UnsupportedError, "training_step must"):
            self.trainer(ONE, kinds=(None, Eager)).train()
        with self.assertRaisesRegex(pipeshard.UnsupportedError, "Watcher.on_pre_optimizer_step"):
            self.trainer(ONE, given=dict(callbacks=[Watcher()])).train()
