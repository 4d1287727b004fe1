"""What torch.export loses is kept, or refused."""

import functools
import random
import types

import numpy
import torch
import torch.nn.functional as F
from support import DATA, PIPELINE, TestCase, classify, eager_step, mlp, plan_for, rows, sgd
from torch.utils.checkpoint import checkpoint

import pipeshard


def around(middle):
    return lambda model, batch: F.cross_entropy(model[1:](middle(model[0](batch["x"]))), batch["y"])


class SplitAndClip(torch.autograd.Function):
    @staticmethod
    def forward(x, limit):
        return x.sign(), x * x

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(inputs[0])
        ctx.limit = inputs[1]

    @staticmethod
    def backward(ctx, first, second):
        return (first + second * ctx.saved_tensors[0]).clamp(-ctx.limit, ctx.limit), None


class GradientsTest(TestCase):
    def test_a_function_with_several_results_and_saved_tensors(self):
        self.assert_trains_alike(
            around(lambda h: sum(SplitAndClip.apply(h, 0.01))), layout=PIPELINE
        )

    def test_a_hook_on_an_activation(self):
        def hooked(h):
            h.register_hook(lambda gradient: gradient.clamp(min=0))
            return h * h + h

        self.assert_trains_alike(around(hooked), layout=PIPELINE)

    def test_a_hook_on_a_weight_sees_the_whole_gradient(self):
        def make():
            model = mlp()
            model[0].weight.register_hook(torch.sign)
            return model

        for layout in (PIPELINE, DATA):
            self.assert_trains_alike(classify, layout=layout, make=make)

    def test_both_kinds_of_checkpointing(self):
        def loss(model, batch):
            h = checkpoint(model[1:3], model[0](batch["x"]), use_reentrant=True)
            return F.cross_entropy(checkpoint(model[3:], h, use_reentrant=False), batch["y"])

        self.assert_trains_alike(loss)

    def test_weights_that_the_loss_freezes_for_a_while(self):
        def loss(model, batch):
            model[4].requires_grad_(False)
            first = classify(model, batch)
            model[4].requires_grad_(True)
            return first + 2 * classify(model, batch)

        self.assert_trains_alike(loss)

    def test_an_autocast_block_rounds(self):
        def loss(model, batch):
            with torch.autocast("cpu", torch.bfloat16):
                h = model[0](batch["x"])
            return F.cross_entropy(model[1:](h.float()), batch["y"])

        model, batch = mlp(), rows(8)[0]
        with plan_for(model, sgd(model), loss).launch() as job:
            self.assert_same(job.evaluate(batch).loss, loss(model, batch).item(), 1e-6)
        self.assertGreater(abs(loss(model, batch) - classify(model, batch)), 1e-5)

    def test_stock_layers_and_losses(self):
        def make():
            torch.manual_seed(0)
            layer = torch.nn.TransformerEncoderLayer(2, 1, 4, 0, batch_first=True)
            encoder = torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
            return torch.nn.ModuleList([torch.nn.LSTM(2, 2, batch_first=True), encoder])

        def loss(model, batch):
            mask = torch.nn.Transformer.generate_square_subsequent_mask(3)
            h = model[1](model[0](batch["x"].view(-1, 3, 2))[0], mask)[..., 0]
            chosen = torch.distributions.Categorical(logits=h).log_prob(batch["y"]).mean()
            return F.binary_cross_entropy((h * 30).sigmoid(), (h > 0).float()) - chosen

        self.assert_trains_alike(loss, make=make, layout=PIPELINE)

    def test_the_final_states_and_the_dropout_of_recurrent_layers(self):
        def loss(model, batch):
            out, state = model(batch["x"].view(-1, 3, 2))
            out, state = model(batch["x"].view(-1, 3, 2), state)
            h = state[0] if isinstance(state, tuple) else state
            rows_first = h.transpose(0, 1).reshape(len(out), -1)
            return F.cross_entropy(rows_first, batch["y"]) + h[-1, :, 0].mean() + out.mean()

        for kind in (torch.nn.LSTM, torch.nn.GRU):
            for dropout in (0.0, 1.0):

                def make(kind=kind, dropout=dropout):
                    torch.manual_seed(0)
                    return kind(2, 2, 2, batch_first=True, dropout=dropout, bidirectional=True)

                with self.subTest(kind=kind, dropout=dropout):
                    self.assert_trains_alike(loss, make=make)

    def test_an_attribute_that_is_moved_to_where_it_is(self):
        def make():
            model = mlp()
            model.table = torch.arange(6.0)
            return model

        def loss(model, batch):
            model.table = model.table.to(batch["x"].device)
            return F.cross_entropy(model(batch["x"] * model.table), batch["y"])

        self.assert_trains_alike(loss, make=make)

    def test_tensors_outside_the_model(self):
        def run(step):
            model, teacher = mlp(), mlp()[:1]
            scale, weights = torch.nn.Parameter(torch.tensor(2.0)), list(model.parameters())

            def loss(model, batch):
                return (
                    classify(model, batch) * scale
                    + weights[0].square().sum()
                    + teacher(batch["x"]).mean()
                )

            step(model, torch.optim.SGD([*weights, scale], 0.1), loss)
            return model.state_dict() | {"scale": scale}

        def ours(model, optimizer, loss):
            with plan_for(model, optimizer, loss).launch() as job:
                job.step(rows(8)[0])

        self.assert_same(run(ours), run(lambda m, o, loss: eager_step(m, o, rows(8)[0], loss=loss)))


class PythonValuesTest(TestCase):
    def test_a_change_of_one_is_followed(self):
        ours, theirs, settings = mlp(), mlp(), {"weight": 1.0}
        shift = torch.zeros(())
        ours.gain = theirs.gain = 1.0

        def loss(model, batch):
            return classify(model, batch) * settings["weight"] * model.gain + shift

        def change_gain():
            ours.gain = theirs.gain = 3.0

        batch, reference = rows(8)[0], sgd(theirs)
        with plan_for(ours, sgd(ours), loss).launch() as job:
            for change in (lambda: settings.update(weight=0.5), change_gain, lambda: shift.add_(1)):
                change()
                self.assert_same(
                    job.step(batch).loss, eager_step(theirs, reference, batch, loss=loss)
                )

    def test_the_scripts_own_objects_are_searched(self):
        class Settings:
            beta = 1.0

        class Trainer:
            def __init__(self):
                self.settings = Settings()

            @property
            def beta(self):
                return self.settings.beta

            def weight(self):
                return self.beta

            def loss(self, model, batch, table):
                return classify(model, batch) * self.weight() * table["rates"][0]

        trainer, table, model, batch = Trainer(), {"rates": [1.0]}, mlp(), rows(8)[0]
        loss = functools.partial(trainer.loss, table=table)
        with plan_for(model, sgd(model), loss).launch() as job:
            for trainer.settings.beta, table["rates"][0] in ((1.0, 1.0), (2.0, 1.0), (2.0, 3.0)):
                wanted = loss(model, batch).item()
                self.assert_same(job.step(batch).loss, wanted)

    def test_a_method_that_the_loss_calls_is_searched(self):
        class Head(torch.nn.Linear):
            def loss(self, x):
                return self(x).square().mean() * self.settings["beta"]

        model, batch = torch.nn.ModuleDict({"head": Head(6, 2)}), rows(8)[0]
        model.head.settings = {"beta": 1.0}
        with plan_for(model, sgd(model), lambda m, b: m.head.loss(b["x"])).launch() as job:
            model.head.settings["beta"] = 2.0
            wanted = model.head.loss(batch["x"]).item()
            self.assert_same(job.step(batch).loss, wanted)

    def test_values_that_the_loss_does_not_read_cost_no_export(self):
        stats, model = {"beta": 1.0, "steps": 0}, mlp()
        loss = around(lambda h: h * stats["beta"])
        with plan_for(model, sgd(model), loss).launch() as job, self.assertNoLogs("pipeshard"):
            for stats["steps"] in range(8):
                job.step(rows(8)[0])

    def test_numbers_and_whole_tensors_in_the_batch(self):
        def loss(model, batch):
            return F.cross_entropy(model(batch["x"]) / batch["heat"], batch["y"], batch["weights"])

        batches = [
            batch
            | {"heat": torch.tensor(1.0 + i), "weights": torch.rand(3) + 1, "text": [str(i)] * 8}
            for i, batch in enumerate(rows(8, 8, 4))
        ]
        for layout in (PIPELINE, DATA):
            self.assert_trains_alike(loss, batches, layout)

    def test_a_branch_on_a_size_is_taken_anew(self):
        loss = around(lambda h: h * 2 if h.shape[0] > 5 else h / h.shape[0])
        self.assert_trains_alike(loss, rows(8, 7, 4, 1, 5), PIPELINE)


class RefusalsTest(TestCase):
    def refusal(self, loss, model=None, optimizer=sgd):
        model = model or mlp()
        with self.assertRaises(pipeshard.UnsupportedError) as caught:
            plan_for(model, optimizer(model), loss)
        return str(caught.exception)

    def test_all_come_at_once_with_module_and_line(self):
        class Odd(torch.nn.Module):
            def forward(self, h):
                h.register_hook([].append)
                torch.fft.fft(h)  # Nothing needs it.
                h = torch.lgamma(h)
                return torch.digamma(h)

        model = mlp()
        model[1] = Odd()
        text = self.refusal(classify, model, lambda m: torch.optim.Adagrad(m.parameters()))
        for part in (
            "Adagrad",
            "lgamma in '1'",
            "h = torch.lgamma(h)",
            "digamma",
            "register_hook([].append)",
        ):
            self.assertIn(part, text)
        self.assertNotIn("fft", text)

    def test_dependence_on_the_data_shows_its_line(self):
        def branch(h):
            if h.sum() > 0:
                return h
            return -h

        self.assertIn("if h.sum() > 0:", self.refusal(around(branch)))
        self.assertIn("h[h > 0]", self.refusal(around(lambda h: h + h[h > 0].sum())))

    def test_changes_that_a_step_cannot_make(self):
        def counts(model, batch):
            model.calls += 1
            model.seen.add_(1)
            model.last = batch["x"].mean()
            return classify(model, batch) * random.random()

        model = mlp()
        model.calls = 0
        model.register_buffer("seen", torch.zeros(()))
        model.register_buffer("last", torch.zeros(()))
        text = self.refusal(counts, model)
        for part in ("'calls'", "random"):
            self.assertIn(part, text)
        self.assertEqual((model.calls, model.seen.item(), model.last.item()), (0, 0, 0))

    def test_a_tensor_that_is_left_for_the_next_call(self):
        def smooth(kept, loss):
            kept.mean = loss.detach() + getattr(kept, "mean", 0)
            return loss / kept.mean

        for kept in (types.SimpleNamespace(), types.SimpleNamespace(mean=torch.ones(()))):
            before = dict(vars(kept))
            text = self.refusal(
                lambda model, batch, kept=kept: smooth(kept, classify(model, batch))
            )
            self.assertIn("mean' for its next call", text)
            self.assertEqual(vars(kept), before)

    def test_a_flag_that_makes_the_first_call_special(self):
        def loss(model, batch):
            is_first, model.is_new = model.is_new, False
            return classify(model, batch) * 2 if is_first else classify(model, batch)

        model = mlp()
        model.is_new = True
        self.assertIn("'is_new' for its next call", self.refusal(loss, model))
        self.assertTrue(model.is_new)

    def test_a_counter_that_a_helper_is_handed(self):
        def count(kept):
            kept.calls += 1
            return kept.calls

        kept = types.SimpleNamespace(calls=0)
        self.assertIn(
            "'kept.calls'", self.refusal(lambda model, batch: classify(model, batch) * count(kept))
        )

    def test_a_cache_and_a_log_may_be_left(self):
        def loss(model, batch):
            if not hasattr(model, "cache"):
                model.cache = torch.arange(3.0).sum()
            model.last = classify(model, batch)
            return model.last * model.cache

        self.assert_trains_alike(loss)

    def test_numpys_draws_and_a_log_in_the_loss(self):
        log, own = [], numpy.random.default_rng(0)
        self.assertIn("'log'", self.refusal(around(lambda h: log.append(h) or h)))
        self.assertEqual(log, [])
        for chance in (numpy.random, own):
            self.assertIn("NumPy", self.refusal(around(lambda h, c=chance: h * c.beta(1, 1))))

    def test_a_wrong_option_is_named_as_in_python(self):
        with self.assertRaisesRegex(ValueError, "^device_memory"):
            plan_for(mlp(), None, device_memory="much")
