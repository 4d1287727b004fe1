"""The help, the version, and what a mistyped word gets."""

import re

from support import TINY_GPT, ProgramTest


class HelpTest(ProgramTest):
    def test_the_version_and_no_command(self):
        self.assertRegex(self.call("--version").stdout, r"\Apipeshard \d+\.\d+\.\d+\n\Z")
        self.assertIn("pipeshard [OPTIONS]", self.call(status=2).stderr)

    def test_each_command_has_examples_of_its_own_flags(self):
        listing, overview = self.call("--help").stdout.split("Examples:")
        commands = re.findall(r"^  ([a-z]+)  ", listing.lower().split("subcommands:")[1], re.M)
        self.assertIn("train", commands)
        for command in commands:
            with self.subTest(command):
                self.assertIn(f"  pipeshard {command} ", overview)
                flags, examples = self.call(command, "--help").stdout.split("Examples:")
                self.assertEqual(set(re.findall(r"pipeshard (\w+)", examples)), {command})
                for flag in re.findall(r" (--?[a-z-]+)", examples):
                    self.assertRegex(flags, rf"[ ,]{flag}[ ,]")


class SuggestionTest(ProgramTest):
    def error_of(self, *words):
        return self.call(*words, status=2).stderr

    def test_a_mistyped_flag(self):
        slips = {
            "--stpes": "--steps",
            "--step": "--steps",
            "--micro-batches": "--microbatches",
            "--weight_decay": "--weight-decay",
            "--batch-size": "--batch",
            "--optim": "--optimizer",
            "--optimiser": "--optimizer",
            "--LR": "--lr",
            "\u2014steps": "--steps",
        }
        for typed, meant in slips.items():
            for words in ([typed, "3"], [f"{typed}=3"]):
                with self.subTest(words):
                    error = self.error_of("train", TINY_GPT, *words, "--data", self.book)
                    self.assertIn(f"there is no flag {typed}; did you mean {meant}?", error)

    def test_it_comes_before_the_flag_that_is_then_missing(self):
        self.assertIn("did you mean --data?", self.error_of("train", TINY_GPT, "--dta", self.book))

    def test_a_mistyped_command(self):
        error = self.error_of("trian", TINY_GPT, "--data", self.book)
        self.assertIn("there is no command trian; did you mean train?", error)
        self.assertIn("did you mean --version?", self.error_of("--verison"))

    def test_nothing_is_suggested_for_a_word_like_no_other(self):
        for words in (["--frobnicate", "steps"], ["--x"], ["--" + "z" * 100_000]):
            error = self.error_of("train", TINY_GPT, "--data", self.book, *words)
            self.assertIn(words[0][:12], error)
            self.assertNotIn("did you mean", error)
        self.assertNotIn("did you mean", self.error_of("keep-wroker"))
