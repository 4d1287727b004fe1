// Elementwise programs that become one.
#include <algorithm>
#include <optional>

#include "pipeshard/compiler/lowering/merging/merge.h"
#include "pipeshard/compiler/lowering/values/fusion.h"

namespace pipeshard {
namespace {

constexpr int kMostMergedSteps = 128;
constexpr size_t kMostPieces = 4;
constexpr size_t kMostMergedOutputs = 4;
// The later of two siblings moves up by at most this many kernels, and its results live that
// longer.
constexpr int kMostSiblingDistance = 8;

int StepsOf(const DraftKernel& kernel) { return kernel.kernel.elementwise().steps_size(); }

std::vector<FusedProgram::Term> LoadAll(FusedProgram& program, const std::vector<Strided>& views) {
  std::vector<FusedProgram::Term> terms;
  terms.reserve(views.size());
  for (const Strided& view : views) terms.push_back(program.Load(view));
  return terms;
}

void SpliceAndStore(FusedProgram& program, const DraftKernel& kernel,
                    std::vector<FusedProgram::Term> inputs) {
  const auto results = program.Splice(kernel.kernel.elementwise(), std::move(inputs));
  for (size_t i = 0; i < results.size(); ++i) program.Store(results[i], kernel.outputs[i]);
}

// The reader with the writer's program in place of one input, if the writer makes all of that.
std::optional<DraftKernel> Inlined(const DraftKernel& writer, const DraftKernel& reader,
                                   size_t input) {
  const Strided& part = reader.inputs[input];
  if (!writer.outputs[0].Following(writer.outputs[0], part)) return std::nullopt;
  FusedProgram program(part.shape);
  std::vector<FusedProgram::Term> terms;
  for (const Strided& view : writer.inputs) {
    const std::optional<Strided> source = view.Following(writer.outputs[0], part);
    if (!source) return std::nullopt;
    terms.push_back(program.Load(*source));
  }
  const FusedProgram::Term written = program.Splice(writer.kernel.elementwise(), terms)[0];
  terms.clear();
  for (size_t i = 0; i < reader.inputs.size(); ++i) {
    terms.push_back(i == input ? written : program.Load(reader.inputs[i]));
  }
  SpliceAndStore(program, reader, std::move(terms));
  return std::move(program).Finish();
}

DraftKernel SliceOf(DraftKernel kernel, int dim, int64_t begin, int64_t end) {
  for (Strided& view : kernel.inputs) view = view.Sliced(dim, begin, end);
  for (Strided& view : kernel.outputs) view = view.Sliced(dim, begin, end);
  return kernel;
}

// The reader, cut along `dim` where each of the writers begins. Nothing unless each piece reads
// one.
std::vector<DraftKernel> InlinedAlong(int dim, const std::vector<KernelPlace>& writers,
                                      const DraftKernel& reader, size_t input) {
  const Strided& view = reader.inputs[input];
  std::vector<DraftKernel> pieces;
  int64_t begin = 0;
  for (size_t i = 0; i < writers.size() && view.strides[dim] > 0; ++i) {
    const int64_t end = i + 1 == writers.size()
                            ? view.shape[dim]
                            : (writers[i + 1]->outputs[0].offset - view.offset) / view.strides[dim];
    if (end <= begin || end > view.shape[dim]) return {};
    std::optional<DraftKernel> piece =
        Inlined(*writers[i], SliceOf(reader, dim, begin, end), input);
    if (!piece) return {};
    pieces.push_back(*std::move(piece));
    begin = end;
  }
  return pieces;
}

class Inliner {
 public:
  explicit Inliner(KernelList& kernels) : kernels_(kernels) {}

  // From the last kernel back, so that a chain of programs gathers in its last. Whether any moved.
  bool Sweep() {
    bool has_moved_any = false;
    for (KernelPlace after = kernels_.end(); after != kernels_.begin();) {
      const KernelPlace reader = std::prev(after);
      const size_t inputs = reader->kernel.has_elementwise() ? reader->inputs.size() : 0;
      bool has_changed = false;
      for (size_t input = 0; input < inputs && !has_changed; ++input)
        has_changed = InlineInput(reader, input);
      if (!has_changed) after = reader;
      has_moved_any |= has_changed;
    }
    return has_moved_any;
  }

 private:
  // Whether other kernels have taken the reader's place.
  bool InlineInput(KernelPlace reader, size_t input) {
    const Strided view = reader->inputs[input];
    std::vector<KernelPlace> writers = kernels_.WritersOf(view.storage);
    const auto can_move = [&](KernelPlace writer) { return CanMove(writer, reader); };
    if (!IsReadOnce(view) || writers.size() > kMostPieces ||
        !std::ranges::all_of(writers, can_move)) {
      return false;
    }
    std::ranges::sort(writers, {}, [](KernelPlace writer) { return writer->outputs[0].offset; });
    std::vector<DraftKernel> pieces = PiecesOf(writers, *reader, input);
    if (pieces.empty()) return false;
    for (DraftKernel& piece : pieces) kernels_.InsertBefore(reader, std::move(piece));
    kernels_.Erase(reader);
    if (kernels_.ReadersOf(view.storage).empty()) {
      for (const KernelPlace writer : writers) kernels_.Erase(writer);
    }
    return true;
  }

  // Whether only programs read the storage, and together no more elements than it has. Storing in
  // 8 bits rounds on purpose.
  bool IsReadOnce(const Strided& view) {
    if (!kernels_.IsPrivate(view) || (IsFloat(view.dtype) && SizeOf(view.dtype) == 1)) return false;
    int64_t bytes = 0;
    KernelPlace previous = kernels_.end();
    for (const KernelPlace reader : kernels_.ReadersOf(view.storage)) {
      if (!reader->kernel.has_elementwise()) return false;
      if (std::exchange(previous, reader) == reader) continue;
      for (const Strided& read : reader->inputs) {
        if (read.storage == view.storage) bytes += NumElements(read.shape) * SizeOf(read.dtype);
      }
    }
    return bytes <= kernels_.storages()[view.storage].bytes;
  }

  bool CanMove(KernelPlace writer, KernelPlace reader) const {
    return IsPlaceless(*writer) && writer->outputs.size() == 1 &&
           StepsOf(*writer) + StepsOf(*reader) <= kMostMergedSteps &&
           !kernels_.IsWrittenBetween(writer, std::next(reader), writer->inputs);
  }

  static std::vector<DraftKernel> PiecesOf(const std::vector<KernelPlace>& writers,
                                           const DraftKernel& reader, size_t input) {
    for (const KernelPlace writer : writers) {
      if (std::optional<DraftKernel> whole = Inlined(*writer, reader, input))
        return {*std::move(whole)};
    }
    const int rank = IsPlaceless(reader) && writers.size() > 1
                         ? static_cast<int>(reader.outputs[0].shape.size())
                         : 0;
    for (int dim = 0; dim < rank; ++dim) {
      if (auto pieces = InlinedAlong(dim, writers, reader, input); !pieces.empty()) return pieces;
    }
    return {};
  }

  KernelList& kernels_;
};

bool RepeatsElements(const Strided& view) {
  for (size_t dim = 0; dim < view.shape.size(); ++dim) {
    if (view.shape[dim] > 1 && view.strides[dim] == 0) return true;
  }
  return false;
}

// They are the only outputs that repeat an element.
std::vector<Strided> PeaksOf(const DraftKernel& kernel) {
  std::vector<Strided> peaks;
  std::ranges::copy_if(kernel.outputs, std::back_inserter(peaks), RepeatsElements);
  return peaks;
}

size_t StoredOutputsOf(const DraftKernel& kernel) {
  return kernel.outputs.size() - PeaksOf(kernel).size();
}

// Outputs of one layout let a thread write each with wide accesses.
bool AreSiblings(const DraftKernel& first, const DraftKernel& second) {
  const auto is_shared = [&](const Strided& view) {
    return !RepeatsElements(view) && std::ranges::count(first.inputs, view) > 0;
  };
  return first.kernel.has_elementwise() && first.outputs[0].strides == second.outputs[0].strides &&
         StoredOutputsOf(first) + StoredOutputsOf(second) <= kMostMergedOutputs &&
         StepsOf(first) + StepsOf(second) <= kMostMergedSteps &&
         std::ranges::any_of(second.inputs, is_shared);
}

// Whether the second only computes again what the first has stored, for this task alone.
bool Repeats(KernelList& kernels, const DraftKernel& first, const DraftKernel& second) {
  const auto is_alone = [&](const Strided& view) {
    return kernels.IsPrivate(view) && kernels.WritersOf(view.storage).size() == 1;
  };
  Strided twin = second.outputs[0];
  twin.storage = first.outputs[0].storage;
  return second.outputs.size() == 1 && first.outputs == std::vector{twin} &&
         first.inputs == second.inputs && is_alone(twin) && is_alone(second.outputs[0]) &&
         first.kernel.SerializeAsString() == second.kernel.SerializeAsString();
}

// Whether an earlier program now does this one's work too.
bool JoinSibling(KernelList& kernels, KernelPlace second) {
  const auto can_move = [&](const Strided& view) {
    return kernels.IsFresh(view) || RepeatsElements(view);
  };
  if (!second->kernel.has_elementwise() || !std::ranges::all_of(second->outputs, can_move))
    return false;
  KernelPlace first = second;
  for (int distance = 0; distance < kMostSiblingDistance && first != kernels.begin(); ++distance) {
    if (!AreSiblings(*--first, *second) ||
        kernels.IsWrittenBetween(first, second, second->inputs) ||
        kernels.IsUsedBetween(first, second, PeaksOf(*second)))
      continue;
    if (Repeats(kernels, *first, *second)) {
      kernels.Redirect(second->outputs[0].storage, first->outputs[0].storage);
      return true;
    }
    FusedProgram program(first->outputs[0].shape);
    for (const KernelPlace each : {first, second}) {
      SpliceAndStore(program, *each, LoadAll(program, each->inputs));
    }
    kernels.Replace(first, std::move(program).Finish());
    return true;
  }
  return false;
}

bool RaisesOnePeak(const DraftKernel& kernel) {
  return kernel.kernel.has_reduce() && kernel.kernel.reduce().kind() == proto::Reduce::MAX_ABS &&
         kernel.kernel.accumulate() && NumElements(kernel.outputs[0].shape) == 1 &&
         NumElements(kernel.inputs[0].shape) > 1;
}

// Whether the next kernel now does this one's work too.
bool JoinReader(KernelList& kernels, KernelPlace measure) {
  const KernelPlace reader = std::next(measure);
  if (!RaisesOnePeak(*measure) || reader == kernels.end() || !reader->kernel.has_elementwise() ||
      kernels.IsUsedBetween(reader, std::next(reader), measure->outputs)) {
    return false;
  }
  const Shape& shape = reader->outputs[0].shape;
  const auto measured = std::ranges::find_if(reader->inputs, [&](const Strided& view) {
    return view.IsDense() && view.storage == measure->inputs[0].storage &&
           view.offset == measure->inputs[0].offset &&
           NumElements(shape) == NumElements(measure->inputs[0].shape);
  });
  if (measured == reader->inputs.end()) return false;
  FusedProgram program(shape);
  SpliceAndStore(program, *reader, LoadAll(program, reader->inputs));
  Strided peak = measure->outputs[0];
  peak.shape = shape;
  peak.strides.assign(shape.size(), 0);
  program.Store(program.Apply(proto::FN_PEAK, DType::kFloat32, {program.Load(*measured)}), peak);
  kernels.Replace(reader, std::move(program).Finish());
  return true;
}

}  // namespace

bool IsPlaceless(const DraftKernel& kernel) {
  return kernel.kernel.has_elementwise() &&
         std::ranges::count(kernel.kernel.elementwise().steps(), proto::FN_INDEX,
                            &proto::Elementwise::Step::function) == 0;
}

void MergePeaks(KernelList& kernels) {
  for (KernelPlace place = kernels.begin(); place != kernels.end();) {
    place = JoinReader(kernels, place) ? kernels.Erase(place) : std::next(place);
  }
}

// What one sweep inlines can free a writer for a reader that it has passed.
void InlinePrograms(KernelList& kernels) {
  Inliner inliner(kernels);
  if (inliner.Sweep()) inliner.Sweep();
}

void MergeSiblingPrograms(KernelList& kernels) {
  for (KernelPlace place = kernels.begin(); place != kernels.end();) {
    place = JoinSibling(kernels, place) ? kernels.Erase(place) : std::next(place);
  }
}

}  // namespace pipeshard
