import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
import check_includes


def is_allowed(file, header):
    with tempfile.TemporaryDirectory() as root:
        path = Path(root, "pipeshard", file)
        path.parent.mkdir(parents=True)
        path.write_text(f"#include {header}\n")
        return not list(check_includes.violations(Path(root)))


class CheckIncludes(unittest.TestCase):
    def test_a_folder_may_use_what_its_entries_use(self):
        self.assertTrue(is_allowed("worker/a.cc", '"pipeshard/base/file.h"'))
        self.assertTrue(is_allowed("cli/a.cc", '"pipeshard/compiler/ops.h"'))
        self.assertTrue(is_allowed("runtime/transport/a.cc", "<grpcpp/grpcpp.h>"))

    def test_includes_against_the_table_fail(self):
        self.assertFalse(is_allowed("launcher/a.cc", '"pipeshard/compiler/ops.h"'))
        self.assertFalse(is_allowed("launcher/a.h", '"pipeshard/cli/flags.h"'))
        self.assertFalse(is_allowed("runtime/a.cc", '"../compiler/ops.h"'))
        self.assertFalse(is_allowed("unlisted/a.cc", "<vector>"))

    def test_the_compiler_needs_neither_grpc_nor_cuda(self):
        self.assertFalse(is_allowed("compiler/onnx/a.cc", "<cuda_runtime.h>"))
        self.assertFalse(is_allowed("plan/a.h", '"pipeshard/proto/worker.grpc.pb.h"'))
