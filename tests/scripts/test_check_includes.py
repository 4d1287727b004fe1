import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
import check_includes


def violations(includes):
    with tempfile.TemporaryDirectory() as root:
        for file, header in includes.items():
            path = Path(root, "pipeshard", file)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"#include {header}\n")
        Path(root, "pipeshard/CMakeLists.txt").write_text("FILES plan/plan.h")
        return list(check_includes.violations(Path(root)))


def is_allowed(file, header):
    return not violations({file: header})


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
        self.assertFalse(is_allowed("compiler/import/a.cc", "<cuda_runtime.h>"))
        self.assertFalse(is_allowed("plan/a.h", '"pipeshard/proto/worker.grpc.pb.h"'))

    def test_subfolders_may_use_each_other_only_one_way(self):
        includes = {"plan/a.cc": '"pipeshard/plan/b/b.h"', "plan/b/b.h": '"pipeshard/plan/c/c.h"'}
        self.assertEqual(violations(includes | {"plan/c/c.h": '"pipeshard/plan/plan.h"'}), [])
        self.assertEqual(len(violations(includes | {"plan/c/c.h": '"pipeshard/plan/a.h"'})), 3)

    def test_a_public_header_uses_no_other_kind(self):
        self.assertFalse(is_allowed("plan/plan.h", '"pipeshard/base/file.h"'))

    def test_a_crowded_folder_fails(self):
        self.assertEqual(violations({f"plan/{n}.h": "<map>" for n in range(32)}), [])
        self.assertEqual(len(violations({f"plan/{n}.h": "<map>" for n in range(33)})), 1)
