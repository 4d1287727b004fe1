"""Steps, optimizers, and the model's state while a job runs."""

import copy
import subprocess
import tempfile
import warnings
from pathlib import Path

import safetensors.torch
import torch
from support import DATA, PIPELINE, TestCase, adamw, classify, eager_step, mlp, plan_for, rows, sgd

import pipeshard
from pipeshard.calls import PROGRAM


class StepTest(TestCase):
    def test_the_optimizers_options(self):
        def dampened(model):
            return torch.optim.SGD(model.parameters(), 0.1, 0.9, dampening=0.5, maximize=True)

        def amsgrad(model):
            return torch.optim.Adam(
                model.parameters(), 0.01, (0.5, 0.5), amsgrad=True, maximize=True
            )

        for optimizer in (dampened, amsgrad):
            self.assert_trains_alike(classify, rows(8, 8, 8), DATA, optimizer=optimizer)

    def test_batches_of_any_shapes_add_up(self):
        def loss(model, batch):
            return classify(model, batch), {"rows": (batch["y"] >= 0).sum()}

        ours, theirs, batches = mlp(), mlp(), rows(8, 3, 1)
        with plan_for(ours, sgd(ours), loss, PIPELINE).launch() as job:
            result = job.step(*batches)
        self.assert_same(result.loss, eager_step(theirs, sgd(theirs), *batches))
        self.assertEqual(result.metrics, {"rows": 12})
        self.assert_same(ours, theirs)

    def test_evaluation_has_its_own_mode_under_every_schedule(self):
        def make():
            return mlp().insert(1, torch.nn.Dropout(0.5))

        batch = rows(5)[0]
        for schedule, stages in (("1f1b", 2), ("zb-h1", 2), ("zb-v", 4), ("interleaved", 4)):
            model = make().extend([torch.nn.Tanh(), torch.nn.Linear(3, 3)])
            layout = PIPELINE | dict(schedule=schedule, stages=stages)
            with self.subTest(schedule), plan_for(model, sgd(model), layout=layout).launch() as job:
                job.check(batch)
                job.step(batch)
                loss, logits = job.evaluate(batch).loss, job.forward(batch["x"])
                self.assertTrue(model.training)
                self.assert_same(logits, model.eval()(batch["x"]))
                self.assert_same(loss, classify(model, batch).item())

    def test_forward_has_the_weights_that_the_loss_leaves_out(self):
        model, batch = mlp(), rows(8)[0]
        plan = plan_for(model, sgd(model), lambda m, b: classify(m[:3], b), PIPELINE)
        with plan.launch() as job:
            for _ in range(2):
                job.step(batch)
                self.assert_same(job.forward(batch["x"]), model(batch["x"]))
                torch.nn.init.normal_(model[4].weight)

    def test_a_plan_without_an_optimizer_runs_forward(self):
        model, x = mlp(), rows(8)[0]["x"]
        with pipeshard.compile(model, None, x, **PIPELINE).launch() as job:
            self.assert_same(job.forward(x[:3]), model(x[:3]))
            self.assertRaisesRegex(ValueError, "optimizer", job.step, x)

    def test_check_names_the_gradient_that_differs(self):
        def loss(model, batch):
            extra = model[2].bias.sum() * (2 if torch.compiler.is_exporting() else 1)
            return classify(model, batch) + extra - extra.detach()

        model = mlp()
        with plan_for(model, sgd(model), loss).launch() as job:
            self.assertRaisesRegex(RuntimeError, "'2.bias'", job.check, rows(8)[0])

    def test_a_bad_batch_leaves_the_job_running(self):
        model, batch = mlp(), rows(8)[0]
        with plan_for(model, sgd(model), device_memory="512KiB").launch() as job:
            self.assertRaisesRegex(
                ValueError, "out of range", job.step, batch | {"y": batch["y"] + 3}
            )
            self.assertRaisesRegex(ValueError, "memory", job.step, rows(100000)[0])
            self.assertEqual(job.step(batch).step, 1)

    def test_the_program_runs_a_saved_plan(self):
        model, batch = mlp(), rows(8)[0]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            plan_for(model, sgd(model), layout=PIPELINE).save(folder / "plan")
            safetensors.torch.save_file(model.state_dict(), folder / "in.safetensors")
            safetensors.torch.save_file(batch, folder / "data.safetensors")
            command = [PROGRAM, "run", "plan", "--data=data.safetensors", "--save=out.safetensors"]
            refused = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            self.assertIn("no values for '0.weight'", refused.stderr)
            subprocess.run(
                [*command, "--weights=in.safetensors"], cwd=folder, capture_output=True, check=True
            )
            eager_step(model, sgd(model), batch)
            self.assert_same(
                safetensors.torch.load_file(folder / "out.safetensors"), dict(model.state_dict())
            )


class StateTest(TestCase):
    def test_every_way_to_read_the_model_is_fresh(self):
        ours, theirs, batch = mlp(), mlp(), rows(8)[0]
        optimizer, reference = adamw(ours), adamw(theirs)
        reads = [
            lambda model, _: model.state_dict(),
            lambda model, _: model[0](batch["x"]),
            lambda model, _: [weight + 0 for weight in model.parameters()],
            lambda model, _: copy.deepcopy(model[2].bias),
            lambda model, optimizer: optimizer.state[model[0].weight],
            lambda model, _: list(copy.deepcopy(model[4]).parameters()),
            lambda _, optimizer: optimizer.state_dict()["state"],
        ]
        with (
            self.assertRaises(ZeroDivisionError),
            plan_for(ours, optimizer, layout=DATA).launch() as job,
        ):
            for read in reads:
                job.step(batch)
                eager_step(theirs, reference, batch)
                self.assert_same(read(ours, optimizer), read(theirs, reference))
            job.step(batch)
            raise ZeroDivisionError
        eager_step(theirs, reference, batch)
        self.assert_same(list(ours.parameters()), list(theirs.parameters()))

    def test_the_optimizer_goes_on_from_its_state_with_more_weights(self):
        ours, theirs, batch = mlp(), mlp(), rows(8)[0]
        optimizer, reference = adamw(ours), adamw(theirs)
        for trains in (False, True):
            for model in (ours, theirs):
                model[0].requires_grad_(trains)
            plan = plan_for(ours, optimizer)
            for _ in range(2):
                with plan.launch() as job:
                    job.step(batch)
                eager_step(theirs, reference, batch)
        self.assert_same(ours, theirs)
        self.assert_same(optimizer.state_dict()["state"], reference.state_dict()["state"])

    def test_changes_are_followed_or_named(self):
        ours, theirs, batch = mlp(), mlp(), rows(8)[0]
        alias = ours[2].weight.detach()
        with plan_for(ours, sgd(ours)).launch() as job:
            job.step(batch)
            ours.load_state_dict(theirs.state_dict())
            self.assert_same(job.step(batch).loss, classify(theirs, batch).item())
            eager_step(theirs, sgd(theirs), batch)
            for model in (ours, theirs):
                model[2].bias.data.clamp_(max=0.1)
                model[2].weight.data[3, 5] = 2
            self.assert_same(job.step(batch).loss, classify(theirs, batch).item())
            alias.mul_(2)
            self.assertRaisesRegex(ValueError, "'2.weight' was changed", job.step, batch)
            with self.assertLogs("pipeshard", "WARNING"):
                ours.state_dict()
            ours[0].bias.requires_grad_(False)
            self.assertRaisesRegex(ValueError, "requires_grad of '0.bias'", job.step, batch)

    def test_a_change_of_the_optimizers_state_is_named(self):
        model, batch = mlp(), rows(8)[0]
        optimizer = adamw(model)
        with plan_for(model, optimizer).launch() as job:
            job.step(batch)
            optimizer.state.clear()
            self.assertRaisesRegex(ValueError, "state of its optimizer", job.step, batch)
        self.assertEqual({type(weight) for weight in model.parameters()}, {torch.nn.Parameter})

    def test_a_16_bit_model_means_its_float32_self(self):
        batch = rows(8)[0]
        for keep_dtypes in (False, True):
            ours, theirs = mlp().bfloat16(), mlp().bfloat16().float()
            optimizer = torch.optim.SGD(ours.parameters(), 1e-3)
            with plan_for(ours, optimizer).launch(keep_dtypes=keep_dtypes) as job:
                job.check(batch)
                job.step(batch)
            eager_step(theirs, torch.optim.SGD(theirs.parameters(), 1e-3), batch)
            self.assert_same(ours, theirs.bfloat16() if keep_dtypes else theirs, 1e-6)

    def test_a_scheduler_does_not_warn(self):
        model = mlp()
        scheduler = torch.optim.lr_scheduler.StepLR(sgd(model), 1)
        with plan_for(model, scheduler.optimizer).launch() as job, warnings.catch_warnings():
            warnings.simplefilter("error")
            job.step(rows(8)[0])
            scheduler.step()
        self.assertAlmostEqual(scheduler.get_last_lr()[0], 0.01)
